// Conversions between fp32 and the 16-bit types, and the hardware's fast exponential.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/tensor.h"

namespace fastbackend {

using Bf16 = __nv_bfloat16;
using Fp16 = __half;

template <class Element>
constexpr Dtype kDtypeOf = std::is_same_v<Element, Bf16> ? Dtype::kBf16 : Dtype::kFp16;

constexpr float kLog2E = 1.4426950408889634f;

// Calls `body(Element{})`.
template <class Body>
void with_element(Dtype dtype, Body body) {
  dtype == Dtype::kBf16 ? body(Bf16{}) : body(Fp16{});
}

template <class Element>
__device__ inline uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class Element>
__device__ inline uint2 pack(float4 values) {
  return {pack<Element>(values.x, values.y), pack<Element>(values.z, values.w)};
}

template <class Element>
__device__ inline float4 unpack(uint2 bits) {
  const auto* four = reinterpret_cast<const Element*>(&bits);
  return {static_cast<float>(four[0]), static_cast<float>(four[1]), static_cast<float>(four[2]),
          static_cast<float>(four[3])};
}

__device__ inline void operator+=(float4& sum, float4 term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

__device__ inline float4 operator*(float factor, float4 values) {
  return {factor * values.x, factor * values.y, factor * values.z, factor * values.w};
}

// The eight values of one 16-byte access, widened.
struct Eight {
  float at[8];

  template <class Element>
  __device__ static Eight unpack(uint4 bits) {
    Eight eight;
    const auto* elements = reinterpret_cast<const Element*>(&bits);
#pragma unroll
    for (int i = 0; i < 8; ++i) eight.at[i] = static_cast<float>(elements[i]);
    return eight;
  }

  template <class Element>
  __device__ static Eight load(const Element* from) {
    if constexpr (std::is_same_v<Element, float>) {
      const float4 low = reinterpret_cast<const float4*>(from)[0], high = reinterpret_cast<const float4*>(from)[1];
      return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    } else {
      return unpack<Element>(*reinterpret_cast<const uint4*>(from));
    }
  }

  __device__ float sum_of_squares() const {
    float sum = 0;
#pragma unroll
    for (const float value : at) sum += value * value;
    return sum;
  }

  template <class Element>
  __device__ uint4 packed() const {
    return {pack<Element>(at[0], at[1]), pack<Element>(at[2], at[3]), pack<Element>(at[4], at[5]),
            pack<Element>(at[6], at[7])};
  }
};

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace fastbackend
