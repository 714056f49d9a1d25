// A sparse matrix times dense rows. With a bank's expansion it turns canonical filters into all their copies;
// with the transpose it gathers the copies' gradients back. Each sum has one owner, so results are repeatable.
#include "device.cuh"

// mixing.py defines the types Source and Target.
#include "config.cuh"

extern "C" __global__ void mix(const Source* __restrict__ source, Target* __restrict__ target,
                               const int* __restrict__ starts, const int* __restrict__ columns,
                               const float* __restrict__ values, int rows, int width) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const int row = index / width, channel = index % width;
  if (row >= rows) return;
  float sum = 0;
  for (int entry = starts[row]; entry < starts[row + 1]; ++entry)
    sum += values[entry] * float(source[columns[entry] * width + channel]);
  target[index] = Target(sum);
}
