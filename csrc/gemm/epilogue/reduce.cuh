// The epilogue for split K and for unaligned output, which goes through fp32 in shared memory.
#pragma once

#include "gemm/epilogue/values.cuh"
#include "ptx/barrier.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"

namespace fastbackend::gemm {

__device__ inline void store_four(const Params& params, int token, int column, float4 values) {
  const int columns = params.gated ? params.n / 2 : params.n;
  uint16_t* to = static_cast<uint16_t*>(params.out) + token * params.out_stride + column;
  const uint2 pairs = params.fp16 ? pack<Fp16>(values) : pack<Bf16>(values);
  if (params.aligned_out) {
    if (column < columns) *reinterpret_cast<uint2*>(to) = pairs;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i < columns) to[i] = (i < 2 ? pairs.x : pairs.y) >> i % 2 * 16;
  }
}

__device__ inline void store_four_e4m3(const Params& params, int token, int column, float4 values) {
  E4m3* to = static_cast<E4m3*>(params.out) + token * params.out_stride + column;
  const float factor = fast_reciprocal(__ldcg(params.out_scale));
  if (column < params.n / 2) *reinterpret_cast<uint32_t*>(to) = pack_e4m3(factor * values);
}

// Sums the K splits of a tile across the cluster, always in rank order, and stores it at any alignment.
// The partial sums replace the ring at `shared`. A token has the first 8 of every 16 rows, then the second 8.
template <class Sums, bool kCanQuantize = false>
__device__ void reduce_tile(const Params& params, const float (&sums)[Sums::kCount], uint32_t shared, TileOrigin origin,
                            int warp, int split, int member) {
  constexpr TileShape kTile = Sums::kTile;
  constexpr int kThreads = Sums::kThreads, kPitch = kTile.partial_row_bytes(), kSecondRows = 4 * kTile.rows / 2;
  constexpr int kQuads = kTile.rows / 8, kRanksAtOnce = 4;
  const int lane = ptx::lane(), splits = params.config.splits, group = 1 << params.group_shift;

  ptx::named_sync(kAllConsumers, kThreads);
  Sums::store_partial(sums, shared, warp);
  ptx::cluster_share_memory();

  const int count = lesser(params.config.tile.tokens, origin.token_end - origin.token) * kQuads;
  // Warps take turns across the cluster, so that a few tokens still spread over all of it.
  for (int index = 32 * (warp * splits + split) + lane; index < count; index += splits * kThreads) {
    const int token = index / kQuads, quad = index % kQuads;
    const int row = origin.row + quad / 2 * 16 + quad % 2 * 4;
    const auto bias = [&](int at) {
      return float4{bias_of(params, at), bias_of(params, at + 1), bias_of(params, at + 2), bias_of(params, at + 3)};
    };
    float4 first = {}, second = {};
    if (params.bias) first = bias(row), second = bias(row + 8);
    const uint32_t from = shared + token * kPitch + 16 * quad;
    for (int base = 0; base < splits; base += kRanksAtOnce) {
      float4 terms[kRanksAtOnce][2] = {};
#pragma unroll
      for (int i = 0; i < kRanksAtOnce; ++i) {
        if (base + i >= splits) continue;
        terms[i][0] = ptx::load_from_cta(from, (base + i) * group + member);
        terms[i][1] = ptx::load_from_cta(from + kSecondRows, (base + i) * group + member);
      }
#pragma unroll
      for (const auto& term : terms) first += term[0], second += term[1];
    }
    if (params.gated) {
      const float4 values = {gate_times(params, first.x, second.x), gate_times(params, first.y, second.y),
                             gate_times(params, first.z, second.z), gate_times(params, first.w, second.w)};
      const int column = origin.row / 2 + 4 * quad;
      kCanQuantize&& params.out_scale ? store_four_e4m3(params, origin.token + token, column, values)
                                      : store_four(params, origin.token + token, column, values);
    } else {
      store_four(params, origin.token + token, row, first);
      store_four(params, origin.token + token, row + 8, second);
    }
  }
}

}  // namespace fastbackend::gemm
