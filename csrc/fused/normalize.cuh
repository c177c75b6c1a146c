// The arithmetic of an RMSNorm, over a row or over a head.
#pragma once

#include "common/element.cuh"
#include "fused/fused.h"

namespace fastbackend::fused {

__device__ inline float inverse_rms(float squares, int count, NormSettings settings) {
  return rsqrtf(__fdividef(squares, count) + settings.eps);
}

__device__ inline void normalize(Eight& values, float inverse_rms, const Eight& weights, float offset) {
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] *= inverse_rms * (weights.at[i] + offset);
}

}  // namespace fastbackend::fused
