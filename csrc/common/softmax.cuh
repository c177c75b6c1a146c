// Online softmax in base 2.
#pragma once

#include <cmath>

#include "common/element.cuh"

namespace fastbackend {

// The ISA promises only 11 bits, which a cap of 50 would turn into whole percents of a weight. Hopper's is close enough
// for the soft-cap tests against fp64. Other chips get `precise_tanh`.
__device__ inline float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The error is about 1e-7, at the cost of a second special function.
__device__ inline float precise_tanh(float x) {
  return 1.0f - 2.0f * fast_reciprocal(1.0f + fast_exp2(2.0f * kLog2E * x));
}

// The running state of one row. Weights are 2^(logit - base).
struct SoftmaxRow {
  float base = -INFINITY;
  float sum = 0.0f;

  // Returns the factor for all that was summed before.
  __device__ float raise_base(float logit) {
    const float factor = logit > base ? fast_exp2(base - logit) : 1.0f;
    base = logit < base ? base : logit;
    sum = __fmul_rn(sum, factor);
    return factor;
  }

  // While a row has seen no key, every logit is -inf and must not meet an infinite base.
  __device__ float finite_base() const { return base == -INFINITY ? 0.0f : base; }

  // A sink takes weight but has no value. A row with no visible key stays empty.
  __device__ float add_sink(float logit) {
    if (sum == 0.0f) return 1.0f;
    const float factor = raise_base(logit);
    sum += fast_exp2(logit - base);
    return factor;
  }

  __device__ float normalizer() const { return sum == 0.0f ? 0.0f : fast_reciprocal(sum); }
  __device__ float log2_sum() const { return sum == 0.0f ? -INFINITY : base + __log2f(sum); }
};

}  // namespace fastbackend
