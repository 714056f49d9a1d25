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
#include "device.cuh"

// convolution.py defines Element, and the constants and tables that are not defined here.
#include "config.cuh"

constexpr bool TENSOR_CORES = sizeof(Element) == 2;
constexpr int DEPTH = RUN < 2 ? 16 : 8 * RUN;         // of a tile
constexpr int PITCH = DEPTH + 16 / sizeof(Element);   // 16 spare bytes put eight rows in different memory banks
constexpr int SWEEP = THREADS / (DEPTH / RUN);        // rows of a tile that the block loads at once
constexpr int DOWN = ROWS / 2 / 16;                   // the four warps stand 2×2, each on this many
constexpr int ACROSS = COLUMNS / 2 / 8;               // fragments of 16×8 sums
constexpr int PAIR = PLANAR || FILTERS % 2 ? 1 : 2;   // outputs that are stored at once

template <int LENGTH>
struct alignas(LENGTH * sizeof(Element)) Elements {
  Element at[LENGTH];
};
using Run = Elements<RUN>;

struct Pixel {
  int image, y, x;  // `image` is −1 past the end of the batch
};

struct Filter {
  int copy, index;  // `copy` is −1 past the end of the family
};

// Where the values of a batch of feature maps lie. LANES is the number of channels, padding included.
template <int LANES>
struct Maps {
  int height, width;

  __device__ bool holds(Pixel pixel) const {
    return pixel.image >= 0 && unsigned(pixel.y) < unsigned(height) && unsigned(pixel.x) < unsigned(width);
  }
  __device__ long long offset(Pixel pixel, int channel) const {
    const long long area = height * width, place = pixel.y * width + pixel.x;
    return pixel.image * area * LANES + (PLANAR ? channel * area + place : place * LANES + channel);
  }
};
using InputMaps = Maps<INPUT_LANES>;
using OutputMaps = Maps<OUTPUT_LANES>;

__device__ inline Run read(const Element* input, InputMaps maps, Pixel pixel, int point, int sample, int channel) {
  pixel.y = pixel.y * STRIDE + SAMPLE_Y[point][sample];
  pixel.x = pixel.x * STRIDE + SAMPLE_X[point][sample];
  return maps.holds(pixel) ? *reinterpret_cast<const Run*>(input + maps.offset(pixel, channel)) : Run{};
}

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
  if (!BLENDS || (SAMPLES[point] == 1 && SAMPLE_WEIGHT[point][0] == 1)) {
#pragma unroll
    for (int i = 0; i < ROWS / SWEEP; ++i) runs[i] = read(input, maps, pixels[i * SWEEP], point, 0, channel);
    return;
  }
  float blends[ROWS / SWEEP][RUN] = {};
  for (int sample = 0; sample < SAMPLES[point]; ++sample) {
#pragma unroll
    for (int i = 0; i < ROWS / SWEEP; ++i) {
      const Run run = read(input, maps, pixels[i * SWEEP], point, sample, channel);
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

// Add a warp's part of a tile's product to `sums`, which are laid out as `multiply_add` has them.
__device__ inline void accumulate(float (&sums)[DOWN][ACROSS][4], const Element (*left)[PITCH],
                                  const Element (*right)[PITCH], int lane) {
  if constexpr (TENSOR_CORES) {
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) {
      unsigned a[DOWN][4], b[4];
#pragma unroll
      for (int i = 0; i < DOWN; ++i) load_matrices(a[i], &left[16 * i + lane % 16][k + lane / 16 * 8]);
#pragma unroll
      for (int j = 0; j < ACROSS; j += 2) {
        load_matrices(b, &right[8 * j + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 8]);
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
          multiply_add(sums[i][j], a[i], b[0], b[1]);
          multiply_add(sums[i][j + 1], a[i], b[2], b[3]);
        }
      }
    }
  } else {
    for (int k = 0; k < DEPTH; ++k)
#pragma unroll
      for (int i = 0; i < DOWN; ++i)
#pragma unroll
        for (int j = 0; j < ACROSS; ++j)
#pragma unroll
          for (int e = 0; e < 4; ++e)
            sums[i][j][e] += float(left[16 * i + e / 2 * 8 + lane / 4][k]) *
                             float(right[8 * j + lane % 4 * 2 + e % 2][k]);
  }
}

// Store PAIR neighbouring sums, after the bias, the residual and the ReLU.
__device__ inline void finish(const float* sums, const Element* bias, const Element* residual, Element* output,
                              OutputMaps maps, Pixel pixel, Filter filter) {
  if (pixel.image < 0 || filter.copy < 0) return;
  const int channel = filter.copy * FILTERS + filter.index;
  const long long offset = maps.offset(pixel, channel);
  auto values = residual ? *reinterpret_cast<const Elements<PAIR>*>(residual + offset) : Elements<PAIR>{};
#pragma unroll
  for (int e = 0; e < PAIR; ++e) {
    const float value = sums[e] + float(values.at[e]) + (bias ? float(bias[filter.index + e]) : 0.0f);
    values.at[e] = Element(RELU && value < 0 ? 0.0f : value);
  }
  *reinterpret_cast<Elements<PAIR>*>(output + offset) = values;
  // TensorRT's next layer may read the padding of a vectorised format.
  if (channel + PAIR == COPIES * FILTERS)
    for (int spare = COPIES * FILTERS; spare < OUTPUT_LANES; ++spare) output[maps.offset(pixel, spare)] = Element{};
}

// Block (x, y, z) makes tile (x, y) of the product of family z. `bias` and `residual` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
    convolve(const Element* __restrict__ input, const Element* __restrict__ weights, const Element* __restrict__ bias,
             const Element* __restrict__ residual, Element* __restrict__ output, int batch, int height, int width,
             int output_height, int output_width) {
  alignas(16) __shared__ Element left[ROWS][PITCH];
  alignas(16) __shared__ Element right[COLUMNS][PITCH];
  __shared__ Pixel pixels[ROWS];
  __shared__ Filter filters[COLUMNS];

  const int thread = threadIdx.x, family = blockIdx.z;
  if (thread < ROWS) {
    const int row = blockIdx.x * ROWS + thread, image = row / output_width / output_height;
    pixels[thread] = {image < batch ? image : -1, row / output_width % output_height, row % output_width};
  }
  if (thread < COLUMNS) {
    const int column = blockIdx.y * COLUMNS + thread;
    filters[thread] = {column / FILTERS < MEMBERS ? FAMILY_COPY[family][column / FILTERS] : -1, column % FILTERS};
  }
  __syncthreads();

  const int lane = thread % 32, top = thread / 64 * (ROWS / 2), side = thread / 32 % 2 * (COLUMNS / 2);
  const int line = thread / (DEPTH / RUN), place = thread % (DEPTH / RUN) * RUN;
  const int depth = STEPS[family] * CHANNELS;
  float sums[DOWN][ACROSS][4] = {};
  Run points[ROWS / SWEEP], rows[COLUMNS / SWEEP];
  const auto fetch = [&](int start) {
    fetch_weights(rows, weights, filters + line, family, start + place);
    fetch_points(points, input, {height, width}, pixels + line, family, start + place);
  };

  fetch(0);
  for (int start = 0; start < depth; start += DEPTH) {
#pragma unroll
    for (int i = 0; i < ROWS / SWEEP; ++i) *reinterpret_cast<Run*>(&left[line + i * SWEEP][place]) = points[i];
#pragma unroll
    for (int i = 0; i < COLUMNS / SWEEP; ++i) *reinterpret_cast<Run*>(&right[line + i * SWEEP][place]) = rows[i];
    __syncthreads();
    fetch(start + DEPTH);  // into registers, so that the next tile travels while this one is multiplied
    __syncwarp();
    accumulate(sums, left + top, right + side, lane);
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < DOWN; ++i)
#pragma unroll
    for (int j = 0; j < ACROSS; ++j)
#pragma unroll
      for (int e = 0; e < 4; e += PAIR)
        finish(&sums[i][j][e], bias, residual, output, {output_height, output_width},
               pixels[top + 16 * i + e / 2 * 8 + lane / 4], filters[side + 8 * j + lane % 4 * 2 + e % 2]);
}
