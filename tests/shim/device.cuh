// Stands in for kernels/device.cuh and for CUDA itself, so that the kernels' own source runs on a CPU.
//
// Each thread of a block is a coroutine. A warp runs on alone until __syncthreads, so a missing barrier gives
// wrong answers here too.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

using std::max, std::min;

struct Index {
  unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim;

struct Half {
  _Float16 value;

  Half() = default;
  explicit Half(float wide) : value(wide) {}
  explicit operator float() const { return value; }
};

namespace shim {

enum Stop { NEW, WARP, BLOCK, DONE };
constexpr int STACK_BYTES = 1 << 15;

struct Thread {
  jmp_buf place;
  Stop stop = NEW;
  int exchanges = 0;
};
static jmp_buf scheduler;
static Thread* current;
static std::function<void()> body;

static void wait(Stop stop) {
  current->stop = stop;
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

static void resume(Thread& thread, char* stack) {
  current = &thread;
  if (_setjmp(scheduler)) return;
  if (thread.stop != NEW) _longjmp(thread.place, 1);
  static ucontext_t start;
  if (!start.uc_stack.ss_sp) getcontext(&start);
  start.uc_stack = {stack, 0, STACK_BYTES};
  makecontext(&start, [] { body(), wait(DONE); }, 0);
  setcontext(&start);
}

// Returns false if the threads of a warp, or of the block, part ways at an instruction that needs them all.
static bool run_block(char* stacks) {
  std::vector<Thread> threads(blockDim.x);
  const auto agree = [](Thread* first, int count) {
    return std::all_of(first, first + count, [&](Thread& thread) { return thread.stop == first->stop; });
  };
  while (threads[0].stop != DONE) {
    for (unsigned warp = 0; warp < blockDim.x; warp += 32) {
      do {
        for (threadIdx.x = warp; threadIdx.x < warp + 32; ++threadIdx.x)
          resume(threads[threadIdx.x], stacks + threadIdx.x * STACK_BYTES);
        if (!agree(&threads[warp], 32)) return false;
      } while (threads[warp].stop == WARP);
    }
    if (!agree(threads.data(), blockDim.x)) return false;
  }
  return true;
}

// What all 32 lanes passed. Two buffers, since the first lane reaches the next exchange before the last has read.
template <class Value>
static const Value* exchange(const Value& mine) {
  static Value buffers[2][32];
  Value* lanes = buffers[current->exchanges++ % 2];
  lanes[threadIdx.x % 32] = mine;
  wait(WARP);
  return lanes;
}

static float element(unsigned pair, int index) {
  _Float16 halves[2];
  std::memcpy(halves, &pair, 4);
  return halves[index];
}

// As cuLaunchKernel does, take each argument's size and type from the kernel alone.
template <class... Arguments>
static bool launch(void (*kernel)(Arguments...), void** parameters, int pointers, int count, Index grid, int threads) {
  if (count != sizeof...(Arguments) || pointers != (std::is_pointer_v<Arguments> + ...)) return false;
  body = [&]<size_t... I>(std::index_sequence<I...>) {
    return [=] { kernel(*static_cast<Arguments*>(parameters[I])...); };
  }(std::index_sequence_for<Arguments...>());
  blockDim = {unsigned(threads), 1, 1};
  const std::unique_ptr<char[]> stacks(new char[threads * STACK_BYTES]);
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
        if (!run_block(stacks.get())) return false;
  return true;
}

}  // namespace shim

static void __syncthreads() { shim::wait(shim::BLOCK); }
static void __syncwarp() { shim::wait(shim::WARP); }

// fma.rn.f16x2
static unsigned multiply_add_pair(unsigned a, Half factor, unsigned b) {
  _Float16 halves[2];
  for (int i = 0; i < 2; ++i) halves[i] = shim::element(a, i) + float(factor) * shim::element(b, i);
  std::memcpy(&a, halves, 4);
  return a;
}

// ldmatrix.m8n8.x4.b16
static void load_matrices(unsigned (&pairs)[4], const void* row) {
  struct alignas(16) Row {
    unsigned pairs[4];
  };
  const Row* rows = shim::exchange(*static_cast<const Row*>(row));
  const int lane = threadIdx.x % 32;
  for (int matrix = 0; matrix < 4; ++matrix) pairs[matrix] = rows[8 * matrix + lane / 4].pairs[lane % 4];
}

// mma.m16n8k16.row.col.f32.f16.f16.f32
static void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  struct Fragments {
    unsigned a[4], b[2];
  };
  const Fragments* lanes = shim::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k)
      sums[i] += shim::element(lanes[row % 8 * 4 + k % 8 / 2].a[k / 8 * 2 + row / 8], k % 2) *
                 shim::element(lanes[column * 4 + k % 8 / 2].b[k / 8], k % 2);
  }
}
