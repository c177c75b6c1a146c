// The factors that turn a tile's products of e4m3 values into real ones, where they do not change along K.
#pragma once

#include "gemm/formats/slabs.cuh"

namespace fastbackend::gemm {

// A thread's accumulators span two weight rows and a quarter of the tokens. That many factors would not fit in its
// registers while the MMAs run, so each lane keeps those of every 32nd token and the warp trades them at their use.
template <int kTokens>
struct RowScales {
  float rows[2];
  float tokens[ceil_div(kTokens, 32)];

  __device__ void load(const Params& params, TileOrigin origin, int warp) {
    const int lane = ptx::lane();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = __ldcg(params.weight_scale.at(own_row(params, origin, warp, half), 0));
    }
#pragma unroll
    for (int i = 0; i < ceil_div(kTokens, 32); ++i) {
      tokens[i] = __ldcg(params.x_scale.at(lesser(origin.token + 32 * i + lane, origin.token_end - 1), 0));
    }
  }

  __device__ void apply(float (&sums)[kTokens / 2]) const {
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      const float factor = __shfl_sync(ptx::kAllLanes, tokens[token / 32], token % 32 + 2 * (ptx::lane() % 4));
      sums[at] *= factor * rows[0];
      sums[at + 2] *= factor * rows[1];
    }
  }
};

}  // namespace fastbackend::gemm
