// Every instruction that plain C++ cannot spell. Inline PTX spares NVRTC the toolkit's headers.
#pragma once

struct Half {
  unsigned short bits;

  Half() = default;
  __device__ explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

// a + factor · b, where `a`, `b` and the result are pairs of halves.
__device__ inline unsigned multiply_add_pair(unsigned a, Half factor, unsigned b) {
  asm("{ .reg .b32 both; mov.b32 both, {%1, %1}; fma.rn.f16x2 %0, both, %2, %0; }"
      : "+r"(a)
      : "h"(factor.bits), "r"(b));
  return a;
}

// The warp loads four 8×8 matrices from shared memory. Lane l gives the address of row l % 8 of matrix l / 8,
// and receives, from each matrix, elements 2(l % 4) and 2(l % 4) + 1 of row l / 4.
__device__ inline void load_matrices(unsigned (&pairs)[4], const void* row) {
  asm volatile(
      "{ .reg .u64 wide; .reg .u32 address; cvta.to.shared.u64 wide, %4; cvt.u32.u64 address, wide;"
      "  ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [address]; }"
      : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
      : "l"(row)
      : "memory");
}

// The warp adds A (16×16) times B (16×8) to `sums` (16×8), on tensor cores. With g = l / 4 and t = 2(l % 4),
// lane l holds the pairs that start at A[g][t], A[g + 8][t], A[g][t + 8] and A[g + 8][t + 8]; at B[t][g] and
// B[t + 8][g], running down; and at sums[g][t] and sums[g + 8][t].
__device__ inline void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile(
#if __CUDA_ARCH__ >= 800
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      "  {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#else
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
#endif
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
