// Scales that change along K come through the ring, so that no warpgroup waits for global memory between its MMAs.
// They may have any strides and alignment, which rules out TMA.
#pragma once

#include "common/ring.cuh"
#include "gemm/tiles/cluster_place.cuh"
#include "ptx/async_copy.cuh"

namespace fastbackend::gemm {

// A step has a scale for each token, and then one for each weight row. Where kShared says that the rows of gate, and
// those of up, in every 64 of the tile share theirs, it has only those of rows 0 and 8 of the 64.
FB_ANYWHERE constexpr int weight_scale_count(int rows, bool shared) { return shared ? rows / 32 : rows; }
FB_ANYWHERE constexpr int block_scale_bytes(TileShape tile, bool shared) {
  return 16 * ceil_div(tile.tokens + weight_scale_count(tile.rows, shared), 4);
}

template <int kRows, int kTokens, bool kShared>
struct BlockScales {
  // They lie backwards from the barriers, since the slabs must stay 1024 bytes apart.
  __device__ static uint32_t of_tokens(const Ring& ring) {
    return ring.barriers - (ring.slot + 1) * block_scale_bytes({kRows, kTokens}, kShared);
  }
  __device__ static uint32_t of_weights(const Ring& ring) { return of_tokens(ring) + 4 * kTokens; }

  // The role of one warp. Each lane arrives once on a stage's barrier.
  template <class Tiles>
  __device__ static void load(const Params& params, const Tiles& tiles, const ClusterPlace& place, Ring ring) {
    constexpr int kWeightScales = weight_scale_count(kRows, kShared);
    constexpr int kTokenCopies = ceil_div(kTokens, 32), kWeightCopies = ceil_div(kWeightScales, 32);
    const int lane = ptx::lane();
    const auto weight_scale = [&](TileOrigin origin, int index, int step) {
      int row = origin.row + (kShared ? index / 2 * 64 + index % 2 * 8 : index);
      if (params.gated) row = row / 16 * 8 + row % 8 + row / 8 % 2 * (params.n / 2);
      return params.weight_scale.at(lesser(row, params.n - 1), step);
    };

    // The first would come from memory, later than the tokens. Lanes that have the same scale take different steps.
    const int ahead = lesser(place.steps.begin + lane / 2 % 4 * 8, place.steps.end - 1);
    ptx::prefetch_to_l2(weight_scale(tiles.origin(place.cluster, place.member), kShared ? lane % 2 : lane, ahead));
    if (!params.is_tail) ptx::wait_for_previous_kernel();
    for (int unit = place.cluster; unit < tiles.units(); unit += params.clusters) {
      const TileOrigin origin = tiles.origin(unit, place.member);
      const float *tokens[kTokenCopies], *weights[kWeightCopies];
#pragma unroll
      for (int i = 0; i < kTokenCopies; ++i) {
        tokens[i] = params.x_scale.at(lesser(origin.token + 32 * i + lane, origin.token_end - 1), place.steps.begin);
      }
#pragma unroll
      for (int i = 0; i < kWeightCopies; ++i) weights[i] = weight_scale(origin, 32 * i + lane, place.steps.begin);
#pragma unroll 1
      for (int step = place.steps.begin; step < place.steps.end; ++step, ring.advance()) {
        ring.wait_until_empty("an empty GEMM stage for scales");
        copy<kTokens>(of_tokens(ring), tokens, params.x_scale.block_stride);
        copy<kWeightScales>(of_weights(ring), weights, params.weight_scale.block_stride);
        ptx::arrive_after_copies(ring.full());
      }
    }
    ptx::wait_for_copies();
  }

 private:
  template <int kCount, int kCopies>
  __device__ static void copy(uint32_t to, const float* (&from)[kCopies], int stride) {
#pragma unroll
    for (int i = 0; i < kCopies; from[i++] += stride) {
      const int index = 32 * i + ptx::lane();
      if (index < kCount) ptx::copy_float(to + 4 * index, from[i]);
    }
  }
};

}  // namespace fastbackend::gemm
