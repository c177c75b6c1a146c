// A tile of sums with weights on wgmma's 64-row side: `warp` has all tokens of the rows from 16 * warp. Blackwell's
// sums come out of TMEM the same way.
#pragma once

#include "gemm/epilogue/values.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"

namespace fastbackend::gemm {

// Transposes a warpgroup's 64 rows through shared memory and hands them to TMA, which runs on behind the next tile.
template <int kRows, int kTokens>
struct RowsByTokens {
  static constexpr TileShape kTile{kRows, kTokens};
  static constexpr int kCount = kTokens / 2, kThreads = 2 * kRows;
  // Where a warpgroup's operands start in their slabs, for each warpgroup before it.
  static constexpr int kWarpgroupRows = 64, kWarpgroupTokens = 0;
  // Whether `store` can fill `OutputBlocks`.
  static constexpr bool kHoldsBlocks = false;

  uint32_t staging;
  int buffer = 0;

  // `tokens` is kTokens, or 8 fewer.
  template <Output kOutput>
  __device__ void store(const Params& params, const float (&sums)[kCount], TileOrigin origin, int tokens, int warp) {
    constexpr TileShape kTile{kRows, kTokens};
    constexpr int kShrink = shrink_of(kOutput);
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

  // For `reduce_tile`.
  __device__ static void store_partial(const float (&sums)[kCount], uint32_t shared, int warp) {
    constexpr int kPitch = TileShape{kRows, kTokens}.partial_row_bytes(), kSecondRows = 4 * kRows / 2;
    const int lane = ptx::lane();
    const uint32_t mine = shared + 2 * (lane % 4) * kPitch + 4 * (8 * warp + lane / 4);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      ptx::store_shared(mine + (i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * kSecondRows, sums[i]);
    }
  }
};

}  // namespace fastbackend::gemm
