"""Rewrites of ONNX graphs. Each leaves its argument as it was, and needs only the `onnx` package."""
