// The filter-bank convolution, in both forms, as an implicit matrix product that reads canonical filters.
//
// A tap of a copy reads the input at a *point*: a fixed blend of pixels near the output pixel. Copies that read
// the same points in another order, as quarter turns and flips do, are a *family*, and share one product:
//
//   rows     output pixels
//   columns  (copy in the family, canonical filter)
//   depth    (step, channel), where a step is one point in one group of input channels
//
// Points are blended as the left operand is loaded, and the right operand is canonical rows in another order.
// No expanded filter and no sampled map is ever written to memory.
#include "tiles.cuh"

using Run = Vector<RUN>;

// This thread's share of the left operand: RUN channels at `depth`, for every SWEEP-th of `pixels`.
__device__ inline void fetch_points(Run (&runs)[ROWS / SWEEP], const Element* input, InputMaps maps,
                                    const Pixel* pixels, int family, int depth) {
  const int step = depth / CHANNELS;
  if (step >= STEPS[family]) {
#pragma unroll
    for (int i = 0; i < ROWS / SWEEP; ++i) runs[i] = Run{};
    return;
  }
  const int point = STEP_POINT[family][step], channel = STEP_GROUP[family][step] * CHANNELS + depth % CHANNELS;
  const auto sampled = [&](int i, int sample) {
    return read<Run>(input, maps, pixels[i * SWEEP], SAMPLE_Y[point][sample], SAMPLE_X[point][sample], channel);
  };
  if (!BLENDS || (SAMPLES[point] == 1 && SAMPLE_WEIGHT[point][0] == 1)) {
#pragma unroll
    for (int i = 0; i < ROWS / SWEEP; ++i) runs[i] = sampled(i, 0);
    return;
  }
  float blends[ROWS / SWEEP][RUN] = {};
  for (int sample = 0; sample < SAMPLES[point]; ++sample) {
#pragma unroll
    for (int i = 0; i < ROWS / SWEEP; ++i) {
      const Run run = sampled(i, sample);
#pragma unroll
      for (int j = 0; j < RUN; ++j) blends[i][j] += SAMPLE_WEIGHT[point][sample] * float(run.at[j]);
    }
  }
#pragma unroll
  for (int i = 0; i < ROWS / SWEEP; ++i)
#pragma unroll
    for (int j = 0; j < RUN; ++j) runs[i].at[j] = Element(blends[i][j]);
}

// This thread's share of the right operand: RUN channels at `depth`, for every SWEEP-th of `filters`.
__device__ inline void fetch_weights(Run (&runs)[COLUMNS / SWEEP], const Element* weights, const Filter* filters,
                                     int family, int depth) {
  const int step = depth / CHANNELS;
#pragma unroll
  for (int i = 0; i < COLUMNS / SWEEP; ++i) {
    const Filter filter = filters[i * SWEEP];
    const int row = filter.copy >= 0 && step < STEPS[family] ? STEP_ROW[filter.copy][step] : -1;
    const int offset = (filter.index * FILTER_ROWS + row) * CHANNELS + depth % CHANNELS;
    runs[i] = row >= 0 ? *reinterpret_cast<const Run*>(weights + offset) : Run{};
  }
}

// Add a warp's part of a tile's product to `sums`: on tensor cores in FP16, and one by one in FP32.
__device__ inline void accumulate(Sums& sums, const Line* left, const Line* right, Worker me) {
  if constexpr (sizeof(Element) == 2) {
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) {
      const Fragments fragments(left, right, k, me);
      multiply(sums, fragments, fragments);
    }
  } else {
    for (int k = 0; k < DEPTH; ++k)
#pragma unroll
      for (int i = 0; i < DOWN; ++i)
#pragma unroll
        for (int j = 0; j < ACROSS; ++j)
#pragma unroll
          for (int e = 0; e < 4; ++e)
            sums[i][j][e] += float(left[me.top + 16 * i + e / 2 * 8 + me.lane / 4][k]) *
                             float(right[me.side + 8 * j + me.lane % 4 * 2 + e % 2][k]);
  }
}

// Block (x, y, z) makes tile (x, y) of the product of family z. `bias` and `residual` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
    convolve(const Element* __restrict__ input, const Element* __restrict__ weights, const Element* __restrict__ bias,
             const Element* __restrict__ residual, Element* __restrict__ output, int batch, int height, int width,
             int output_height, int output_width) {
  alignas(16) __shared__ Line left[ROWS];
  alignas(16) __shared__ Line right[COLUMNS];
  __shared__ Pixel pixels[ROWS];
  __shared__ Filter filters[COLUMNS];
  const Worker me;
  const Ending ending = {bias, residual, output, {output_height, output_width}};
  const int family = blockIdx.z, depth = STEPS[family] * CHANNELS;
  label(pixels, filters, batch, ending.maps, FAMILY_COPY[family]);

  Sums sums = {};
  Run points[ROWS / SWEEP], rows[COLUMNS / SWEEP];
  const auto fetch = [&](int start) {
    fetch_weights(rows, weights, filters + me.line, family, start + me.place);
    fetch_points(points, input, {height, width}, pixels + me.line, family, start + me.place);
  };

  fetch(0);
  for (int start = 0; start < depth; start += DEPTH) {
#pragma unroll
    for (int i = 0; i < ROWS / SWEEP; ++i) *reinterpret_cast<Run*>(&left[me.line + i * SWEEP][me.place]) = points[i];
#pragma unroll
    for (int i = 0; i < COLUMNS / SWEEP; ++i) *reinterpret_cast<Run*>(&right[me.line + i * SWEEP][me.place]) = rows[i];
    __syncthreads();
    fetch(start + DEPTH);  // into registers, so that the next tile travels while this one is multiplied
    __syncwarp();
    accumulate(sums, left, right, me);
    __syncthreads();
  }
  ending.finish(sums, pixels, filters, 0, me);
}
