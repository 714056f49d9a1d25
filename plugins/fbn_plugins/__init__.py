"""CUDA kernels, their compiler and launcher, and the TensorRT plugin. Never imports torch."""
