// What the convolution kernels share. A block of four warps makes one tile of an implicit matrix product, whose
// rows are output pixels and whose columns are filters, from tiles of the two operands in shared memory.
#pragma once
#include "device.cuh"

// convolution.py defines Element, and the constants and tables that are not defined here.
#include "config.cuh"

constexpr int PITCH = DEPTH + 16 / sizeof(Element);   // 16 spare bytes put eight rows in different memory banks
constexpr int SWEEP = THREADS / (DEPTH / RUN);        // rows of a tile that the block loads at once
constexpr int DOWN = ROWS / 2 / 16;                   // the four warps stand 2×2, each on this many
constexpr int ACROSS = COLUMNS / 2 / 8;               // fragments of 16×8 sums
constexpr int PAIR = PLANAR || FILTERS % 2 ? 1 : 2;   // outputs that are stored at once

template <int LENGTH, class Value = Element>
struct alignas(LENGTH * sizeof(Value)) Vector {
  Value at[LENGTH];
};

using Line = Element[PITCH];
using Sums = float[DOWN][ACROSS][4];  // a warp's, laid out as `multiply_add` has them

// A thread loads RUN values from `place` on, in every SWEEP-th line of a tile from `line` on.
// Its warp's sums start at row `top` and column `side`.
struct Worker {
  int thread = threadIdx.x, lane = thread % 32;
  int line = thread / (DEPTH / RUN), place = thread % (DEPTH / RUN) * RUN;
  int top = thread / 64 * (ROWS / 2), side = thread / 32 % 2 * (COLUMNS / 2);
};

struct Pixel {
  int image, y, x;  // `image` is −1 past the end of the batch
};

struct Filter {
  int copy, index;  // `copy` is −1 past the last column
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

// Say what each row and column of this block's tile is. Columns run through the filters of each of `copies`.
__device__ inline void label(Pixel* pixels, Filter* filters, int batch, OutputMaps maps, const int* copies) {
  const int thread = threadIdx.x;
  if (thread < ROWS) {
    const int row = blockIdx.x * ROWS + thread, image = row / maps.width / maps.height;
    pixels[thread] = {image < batch ? image : -1, row / maps.width % maps.height, row % maps.width};
  }
  if (thread < COLUMNS) {
    const int column = blockIdx.y * COLUMNS + thread;
    filters[thread] = {column / FILTERS < MEMBERS ? copies[column / FILTERS] : -1, column % FILTERS};
  }
  __syncthreads();
}

// The input from `channel` on, at (y, x) from an output pixel times the stride; or zeros, outside the map.
template <class Run>
__device__ inline Run read(const Element* input, InputMaps maps, Pixel pixel, int y, int x, int channel) {
  pixel = {pixel.image, pixel.y * STRIDE + y, pixel.x * STRIDE + x};
  return maps.holds(pixel) ? *reinterpret_cast<const Run*>(input + maps.offset(pixel, channel)) : Run{};
}

// What a warp multiplies on tensor cores: its part of both operands, for the 16 values of depth from `k` on.
struct Fragments {
  unsigned left[DOWN][4], right[ACROSS / 2][4];

  __device__ Fragments(const Line* left_tile, const Line* right_tile, int k, Worker me) {
#pragma unroll
    for (int i = 0; i < DOWN; ++i)
      load_matrices(left[i], &left_tile[me.top + 16 * i + me.lane % 16][k + me.lane / 16 * 8]);
#pragma unroll
    for (int j = 0; j < ACROSS / 2; ++j)
      load_matrices(right[j], &right_tile[me.side + 16 * j + me.lane / 16 * 8 + me.lane % 8][k + me.lane / 8 % 2 * 8]);
  }
};

// Add the left operand of `a` times the right operand of `b`.
__device__ inline void multiply(Sums& sums, const Fragments& a, const Fragments& b) {
#pragma unroll
  for (int j = 0; j < ACROSS; ++j)
#pragma unroll
    for (int i = 0; i < DOWN; ++i)
      multiply_add(sums[i][j], a.left[i], b.right[j / 2][j % 2 * 2], b.right[j / 2][j % 2 * 2 + 1]);
}

// The end of the layer: the bias and the residual, which may be null, the ReLU, and the store.
struct Ending {
  const Element *bias, *residual;
  Element* output;
  OutputMaps maps;

  // A warp's sums, as the copies that come `later` than those of `filters`.
  __device__ void finish(const Sums& sums, const Pixel* pixels, const Filter* filters, int later, Worker me) const {
#pragma unroll
    for (int i = 0; i < DOWN; ++i)
#pragma unroll
      for (int j = 0; j < ACROSS; ++j)
#pragma unroll
        for (int e = 0; e < 4; e += PAIR) {
          const Pixel pixel = pixels[me.top + 16 * i + e / 2 * 8 + me.lane / 4];
          const Filter filter = filters[me.side + 8 * j + me.lane % 4 * 2 + e % 2];
          if (pixel.image >= 0 && filter.copy >= 0) store(&sums[i][j][e], pixel, {filter.copy + later, filter.index});
        }
  }

  // PAIR neighbouring sums.
  __device__ void store(const float* sums, Pixel pixel, Filter filter) const {
    const int channel = filter.copy * FILTERS + filter.index;
    const long long offset = maps.offset(pixel, channel);
    auto values = residual ? *reinterpret_cast<const Vector<PAIR>*>(residual + offset) : Vector<PAIR>{};
#pragma unroll
    for (int e = 0; e < PAIR; ++e) {
      const float value = sums[e] + float(values.at[e]) + (bias ? float(bias[filter.index + e]) : 0.0f);
      values.at[e] = Element(RELU && value < 0 ? 0.0f : value);
    }
    *reinterpret_cast<Vector<PAIR>*>(output + offset) = values;
    // TensorRT's next layer may read the padding of a vectorised format.
    if (channel + PAIR == COPIES * FILTERS)
      for (int spare = COPIES * FILTERS; spare < OUTPUT_LANES; ++spare) output[maps.offset(pixel, spare)] = Element{};
  }
};
