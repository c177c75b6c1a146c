// Arithmetic on the bits of a register, and on the two 16-bit floats in one. Subnormals are kept.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace fastbackend {

// The same bits in both halves.
__host__ __device__ constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

namespace ptx {

template <class Element>
__device__ inline uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (std::is_same_v<Element, __half>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <class Element>
__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (std::is_same_v<Element, __half>) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

// (a & mask) | b in one instruction, which the compiler makes two when both are constants.
__device__ inline uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// Keeps the compiler from moving what is computed from this register before a wgmma fence or wait.
__device__ inline void pin(uint32_t& bits) { asm volatile("" : "+r"(bits)); }

// 0 from 64 places on, where C++ leaves it undefined.
__device__ inline uint64_t shift_left(uint64_t value, uint32_t places) {
  uint64_t result;
  asm("shl.b64 %0, %1, %2;" : "=l"(result) : "l"(value), "r"(places));
  return result;
}

// One half in both. Spelled this way it costs nothing, since the instruction that reads it can select the half.
__device__ inline uint32_t spread_half(uint32_t pair, bool upper) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(upper ? high : low));
  return pair;
}

}  // namespace ptx
}  // namespace fastbackend
