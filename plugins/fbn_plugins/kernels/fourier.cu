// A bank of turned filters in FP16, with 6 multiplications where convolve.cu has 16.
//
// Number copies and input groups MEMBERS·j + s, where j counts quarter turns; `rot8` has two members. A *step* is
// a tap p and a group t < MEMBERS. Turning both gives two sequences, of the input and of member s's filter W:
//
//   Z[j] = X[MEMBERS·j + t](x + p turned j times)        K[j] = W[MEMBERS·j + t](p turned j times)
//
// Copy MEMBERS·g + s is the sum over steps of the circular correlation Σⱼ Z[j]·K[j − g], which a real Fourier
// transform of length 4 makes two real products and a complex one:
//
//   rows     output pixels
//   columns  (member, canonical filter)
//   depth    (step, channel)
//
// Both operands are transformed on their way to shared memory, and the sums transformed back in registers.
// W is blended from canonical rows as it is loaded, so the weights are the very ones that convolve.cu reads.
#include "tiles.cuh"

constexpr int STEPS = SIZE * SIZE * MEMBERS;

using Run = Vector<RUN / 2, unsigned>;  // pairs of halves
using Sequence = Run[4];

// The parts of the spectrum of z: z₀ + z₁ + z₂ + z₃, z₀ − z₁ + z₂ − z₃, z₀ − z₂ and z₁ − z₃.
enum { SUM, ALTERNATION, COSINE, SINE };

// a + factor · b
__device__ inline Run combine(Run a, float factor, Run b) {
#pragma unroll
  for (int i = 0; i < RUN / 2; ++i) a.at[i] = multiply_add_pair(a.at[i], Half(factor), b.at[i]);
  return a;
}

// Z, for RUN channels at `depth`.
__device__ inline void fetch_input(Sequence& z, const Element* input, InputMaps maps, Pixel pixel, int depth) {
  constexpr int QUARTER = MEMBERS * CHANNELS, CENTRE = SIZE / 2 - PADDING;
  const int tap = depth / QUARTER, y = tap / SIZE - SIZE / 2, x = tap % SIZE - SIZE / 2;
  const int ys[] = {y, x, -y, -x}, xs[] = {x, -y, -x, y};
  if (tap >= SIZE * SIZE) pixel.image = -1;
#pragma unroll
  for (int j = 0; j < 4; ++j)
    z[j] = read<Run>(input, maps, pixel, CENTRE + ys[j], CENTRE + xs[j], j * QUARTER + depth % QUARTER);
}

// K, for RUN channels at `depth`.
__device__ inline void fetch_filter(Sequence& k, const Element* weights, Filter filter, int depth) {
  const int step = depth / CHANNELS;
  weights += filter.index * FILTER_ROWS * CHANNELS + depth % CHANNELS;
#pragma unroll
  for (int j = 0; j < 4; ++j) k[j] = Run{};
  if (filter.copy < 0 || step >= STEPS) return;
#pragma unroll 1
  for (int term = 0; term < (BLENDS ? TERMS[filter.copy][step] : 1); ++term)
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Run row = *reinterpret_cast<const Run*>(weights + TERM_ROW[filter.copy][step][term][j] * CHANNELS);
      k[j] = BLENDS ? combine(k[j], TERM_WEIGHT[filter.copy][step][term], row) : row;
    }
}

// Put each part of the spectrum of `z` in its own tile.
template <int LINES>
__device__ inline void transform(const Sequence& z, Line (&tiles)[4][LINES], int line, int place) {
  const Run even = combine(z[0], 1, z[2]), odd = combine(z[1], 1, z[3]);
  const Sequence parts = {combine(even, 1, odd), combine(even, -1, odd), combine(z[0], -1, z[2]),
                          combine(z[1], -1, z[3])};
#pragma unroll
  for (int part = 0; part < 4; ++part) *reinterpret_cast<Run*>(&tiles[part][line][place]) = parts[part];
}

// Add the spectrum of the correlation, which is that of Z times the conjugate of that of K.
__device__ inline void accumulate(Sums (&sums)[4], const Line (&left)[4][ROWS], const Line (&right)[4][COLUMNS],
                                  int k, Worker me) {
#pragma unroll
  for (int part = SUM; part <= ALTERNATION; ++part) {
    const Fragments real(left[part], right[part], k, me);
    multiply(sums[part], real, real);
  }
  Fragments cosine(left[COSINE], right[COSINE], k, me), sine(left[SINE], right[SINE], k, me);
  multiply(sums[COSINE], cosine, cosine);
  multiply(sums[SINE], sine, cosine);
  multiply(sums[COSINE], sine, sine);
#pragma unroll
  for (int i = 0; i < 4 * DOWN; ++i) cosine.left[i / 4][i % 4] ^= 0x80008000;  // the signs of both halves
  multiply(sums[SINE], cosine, sine);
}

// From the parts of the spectrum to the four quarter turns, in place.
__device__ inline void transform_back(float& y0, float& y1, float& y2, float& y3) {
  const float even = (y0 + y1) / 4, odd = (y0 - y1) / 4, cosine = y2 / 2, sine = y3 / 2;
  y0 = even + cosine, y1 = odd + sine, y2 = even - cosine, y3 = odd - sine;
}

// Block (x, y) makes tile (x, y) of the product, for all four quarter turns. `bias` and `residual` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
    fourier(const Element* __restrict__ input, const Element* __restrict__ weights, const Element* __restrict__ bias,
            const Element* __restrict__ residual, Element* __restrict__ output, int batch, int height, int width,
            int output_height, int output_width) {
  alignas(16) __shared__ Line left[4][ROWS];
  alignas(16) __shared__ Line right[4][COLUMNS];
  __shared__ Pixel pixels[ROWS];
  __shared__ Filter filters[COLUMNS];
  const Worker me;
  const Ending ending = {bias, residual, output, {output_height, output_width}};
  label(pixels, filters, batch, ending.maps, FAMILY_COPY[0]);

  Sums sums[4] = {};
  Sequence z[ROWS / SWEEP], k[COLUMNS / SWEEP];
  const auto fetch = [&](int start) {
#pragma unroll
    for (int i = 0; i < ROWS / SWEEP; ++i)
      fetch_input(z[i], input, {height, width}, pixels[me.line + i * SWEEP], start + me.place);
#pragma unroll
    for (int i = 0; i < COLUMNS / SWEEP; ++i)
      fetch_filter(k[i], weights, filters[me.line + i * SWEEP], start + me.place);
  };

  fetch(0);
#pragma unroll 1
  for (int start = 0; start < STEPS * CHANNELS; start += DEPTH) {
#pragma unroll
    for (int i = 0; i < ROWS / SWEEP; ++i) transform(z[i], left, me.line + i * SWEEP, me.place);
#pragma unroll
    for (int i = 0; i < COLUMNS / SWEEP; ++i) transform(k[i], right, me.line + i * SWEEP, me.place);
    __syncthreads();
    fetch(start + DEPTH);  // into registers, so that the next tile travels while this one is multiplied
    __syncwarp();
#pragma unroll
    for (int depth = 0; depth < DEPTH; depth += 16) accumulate(sums, left, right, depth, me);
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < DOWN; ++i)
#pragma unroll
    for (int j = 0; j < ACROSS; ++j)
#pragma unroll
      for (int e = 0; e < 4; ++e)
        transform_back(sums[0][i][j][e], sums[1][i][j][e], sums[2][i][j][e], sums[3][i][j][e]);
#pragma unroll
  for (int turn = 0; turn < 4; ++turn) ending.finish(sums[turn], pixels, filters, turn * MEMBERS, me);
}
