// Conversions to and from the 8-bit float e4m3.
#pragma once

#include <cuda_fp8.h>

#include "common/element.cuh"

namespace fastbackend {

using E4m3 = __nv_fp8_e4m3;

constexpr float kLargestE4m3 = 448.0f;

// For values of at most this size. The floor, which is vLLM's, keeps zeros from dividing by zero.
__device__ inline float e4m3_scale_for(float largest) { return fmaxf(largest, 0x1p-9f) * (1 / kLargestE4m3); }

// Values that are too large saturate.
__device__ inline uint32_t pack_e4m3(float4 values) {
  uint32_t four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
  return four;
}

__device__ inline uint2 pack_e4m3(const Eight& values, float factor) {
  const float* at = values.at;
  return {pack_e4m3(factor * float4{at[0], at[1], at[2], at[3]}),
          pack_e4m3(factor * float4{at[4], at[5], at[6], at[7]})};
}

// Four values as fp16, which holds each exactly.
__device__ inline uint2 widen_e4m3(uint32_t four) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
}

// Four values as bf16, times 2^-120. No instruction converts to that type, so the bits only move to their places in it.
// A NaN becomes 480.
__device__ inline uint2 spread_e4m3(uint32_t four) {
  uint2 pairs;
  asm("prmt.b32 %0, %2, 0, 0x9180; prmt.b32 %1, %2, 0, 0xb3a2;" : "=&r"(pairs.x), "=r"(pairs.y) : "r"(four));
  return {pairs.x * 16 & 0x87f087f0, pairs.y * 16 & 0x87f087f0};
}

}  // namespace fastbackend
