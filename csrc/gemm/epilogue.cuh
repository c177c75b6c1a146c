// The two ways that a tile of accumulators, [weight rows, tokens], becomes output, [tokens, columns].
// Both chips hold the tile in wgmma's layout, where `warp` has the rows from 16 * warp.
#pragma once

#include "common/e4m3.cuh"
#include "gemm/params.h"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"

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

// Transposes a warpgroup's 64 rows through shared memory and hands them to TMA, which runs on behind the next tile.
template <int kRows, int kTokens>
struct TileStore {
  uint32_t staging;
  int buffer = 0;

  // `tokens` is kTokens, or 8 fewer.
  template <Output kOutput>
  __device__ void store(const Params& params, const float (&sums)[kTokens / 2], TileOrigin origin, int tokens,
                        int warp) {
    constexpr TileShape kTile{kRows, kTokens};
    // Weight rows for every two bytes of output.
    constexpr int kShrink = kOutput == Output::kPlain ? 1 : kOutput == Output::kGated ? 2 : 4;
    constexpr int kChunk = kTile.chunk_tokens(), kRowBytes = kSlabRowBytes / kShrink;
    const int lane = ptx::lane(), warpgroup = warp / 4, token = lane % 8;
    const int first_row = origin.row + 64 * warpgroup;
    const int swizzled = kOutput == Output::kGated ? (warp % 4) ^ (token / 2) : (2 * (warp % 4) + lane / 8 % 2) ^ token;
    const int row = origin.row + 16 * warp + lane / 4;
    const float bias[2] = {bias_of(params, row), bias_of(params, row + 8)};
    const float to_e4m3 = kOutput == Output::kGatedE4m3 ? fast_reciprocal(__ldcg(params.out_scale)) : 0;
    const bool whole = params.stages_whole_tile;
    const auto meet = [&] { ptx::named_sync(kFirstWarpgroup + warpgroup, ptx::kWarpgroupThreads); };

    if (whole) ptx::wait_for_tma_stores(), meet();
#pragma unroll
    for (int begin = 0; begin < kTokens; begin += kChunk) {
      const int end = lesser(begin + kChunk, kTokens);
      const uint32_t chunk =
          staging + (whole ? warpgroup * kTokens + begin : (2 * warpgroup + buffer) * kChunk) * kRowBytes;
      buffer ^= 1;
      const auto stage_as = [&]<class Element>(Element) {
#pragma unroll
        for (int eight = begin; eight < end; eight += 8) {
          const float* d = sums + eight / 2;
          [[maybe_unused]] const uint32_t to = chunk + (eight - begin + token) * kRowBytes + 16 * swizzled;
          if constexpr (kOutput == Output::kPlain) {
            ptx::store_transposed(to, pack<Element>(d[0] + bias[0], d[1] + bias[0]),
                                  pack<Element>(d[2] + bias[1], d[3] + bias[1]));
          } else if constexpr (kOutput == Output::kGated) {
            const float low = gate_times(params, d[0], d[2]), high = gate_times(params, d[1], d[3]);
            ptx::store_transposed(to, params.fp16 ? pack<Fp16>(low, high) : pack<Bf16>(low, high));
          } else {  // stmatrix cannot transpose bytes
            const uint32_t pair =
                pack_e4m3(to_e4m3 * float4{gate_times(params, d[0], d[2]), gate_times(params, d[1], d[3])});
            const uint32_t byte = chunk + (eight - begin + 2 * (lane % 4)) * kRowBytes + 8 * (warp % 4) + lane / 4;
            ptx::store_shared_byte(byte, pair), ptx::store_shared_byte(byte + kRowBytes, pair >> 8);
          }
        }
      };
      // Behind the gate's exponentials, converting to both types costs nothing.
      kOutput == Output::kPlain&& params.fp16 ? stage_as(Fp16{}) : stage_as(Bf16{});
      // One barrier says both that this buffer is written and that the other is free.
      ptx::fence_async_proxy();
      if (!whole) ptx::wait_for_tma_stores();
      meet();
      const int box = warp % 4 * kTile.box_tokens();
      if (begin + box < end && ptx::elect_one()) {
        const bool is_short = end == kTokens && begin + box + kTile.box_tokens() > tokens;
        ptx::tma_store(is_short ? params.short_out_map : params.out_map,
                       {first_row / kShrink, origin.token + begin + box, 0, 0}, chunk + box * kRowBytes);
      }
    }
  }
};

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
// The partial sums replace the ring at `shared`. A token's row holds every thread's first row, then every second.
template <int kRows, int kTokens, bool kCanQuantize = false>
__device__ void reduce_tile(const Params& params, const float (&sums)[kTokens / 2], uint32_t shared, TileOrigin origin,
                            int warp, int split, int member) {
  constexpr TileShape kTile{kRows, kTokens};
  constexpr int kThreads = 2 * kRows, kPitch = kTile.partial_row_bytes(), kSecondRows = 4 * kRows / 2;
  constexpr int kQuads = kRows / 8, kRanksAtOnce = 4;
  const int lane = ptx::lane(), splits = params.config.splits, group = 1 << params.group_shift;

  ptx::named_sync(kAllConsumers, kThreads);
  const uint32_t mine = shared + 2 * (lane % 4) * kPitch + 4 * (8 * warp + lane / 4);
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    ptx::store_shared(mine + (i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * kSecondRows, sums[i]);
  }
  ptx::cluster_share_memory();

  const int count = lesser(params.config.tile.tokens, params.m - origin.token) * kQuads;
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
