// What becomes of a sum on its way out, whichever way the tile lies in registers.
#pragma once

#include "common/e4m3.cuh"
#include "gemm/params.h"

namespace fastbackend::gemm {

// Named barriers.
constexpr int kAllConsumers = 1;
constexpr int kFirstWarpgroup = 2;

__device__ inline float gate_times(const Params& params, float gate, float up) {
  // The limit keeps a `cubic` of 0 from meeting an infinity.
  const float slope = fmaf(params.activation.cubic, fminf(gate * gate, 0x1p64f), params.activation.linear);
  return gate * fast_reciprocal(1.0f + fast_exp2(slope * gate)) * up;
}

__device__ inline float bias_of(const Params& params, int row) {
  if (!params.bias || row >= params.n) return 0.0f;
  const uint16_t bits = static_cast<const uint16_t*>(params.bias)[row];
  return params.fp16 ? __half2float(__ushort_as_half(bits)) : __bfloat162float(__ushort_as_bfloat16(bits));
}

enum class Output { kPlain, kGated, kGatedE4m3 };

// Weight rows for every two bytes of output.
FB_ANYWHERE constexpr int shrink_of(Output output) {
  return output == Output::kPlain ? 1 : output == Output::kGated ? 2 : 4;
}

}  // namespace fastbackend::gemm
