"""TensorRT and the GPU beneath it. Importing any of these modules loads neither."""
