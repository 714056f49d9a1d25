"""INT8 for any ONNX graph of convolutions and matrix products, without torch. `search.quantise` is the way in."""
