// What takes the sort's place where each pair is a tile of its own. A pair's place is then its number.
#pragma once

#include "experts/params.h"
#include "fused/quantize.cuh"
#include "gemm/formats/block_scales.cuh"

namespace fastbackend::experts {

// Calls `use(tile, is_last)` for each of this CTA's.
template <int kRows, class Use>
__device__ __forceinline__ void for_each_pair_tile(const GroupedParams& params, Use use) {
  const gemm::GroupedTiles& tiles = params.tiles;
  const auto expert_of = [&](int unit) {
    return tiles.entry_of(unit) < tiles.entries ? params.choices.expert_of(tiles.entry_of(unit)) : -1;
  };
  int next = expert_of(blockIdx.x);
#pragma unroll 1
  for (int unit = blockIdx.x; tiles.entry_of(unit) < tiles.entries; unit += gridDim.x) {
    // Unlike a shuffle, this leaves the value in a uniform register.
    const int expert = __reduce_max_sync(ptx::kAllLanes, next), pair = tiles.entry_of(unit);
    next = expert_of(unit + gridDim.x);
    if (expert < 0) continue;
    use(gemm::GroupedTile{expert, {(unit - pair * tiles.row_tiles) * kRows, pair, pair + 1}},
        [&] { return tiles.entry_of(unit + gridDim.x) >= tiles.entries; });
  }
}

// The first product leaves what the second's sum needs.
__device__ inline void prepare_sum(const GroupedParams& params, int threads) {
  if (params.sum.out || blockIdx.x > 0) return;
  if (threadIdx.x == 0) params.arrivals[1] = 0;
  for (int pair = threadIdx.x; pair < params.choices.pairs; pair += threads) {
    params.sum.places[pair] = params.choices.expert_of(pair) < 0 ? -1 : pair;
  }
}

// One warp rounds a tile's only token to e4m3 on its way into the ring. Four lanes hold a step.
template <class Staged>
struct RoundedToken {
  static constexpr int kLanes = 4, kVectors = kScaleBlock / 8 / kLanes, kSteps = 32 / kLanes;

  const uint4* row;
  uint2 values[kVectors];
  float scale;

  __device__ __forceinline__ void copy(const GroupedParams& params, const Ring& ring, uint32_t slab, int step) {
    const int lane = ptx::lane();
    if (step % kSteps == 0) round(params, step * kScaleBlock / 8 + kVectors * lane);
    ring.wait_until_empty("an empty stage for a rounded token");
    if (lane / kLanes == step % kSteps) {
#pragma unroll
      for (int i = 0; i < kVectors; i += 2) {
        ptx::store_shared(slab + 8 * (lane % kLanes * kVectors + i), values[i], values[i + 1]);
      }
      if (lane % kLanes == 0) ptx::store_shared(Staged::of_tokens(ring), scale);
    }
    ptx::fence_async_proxy();
    ring.full().arrive();
  }

 private:
  __device__ __forceinline__ void round(const GroupedParams& params, int first) {
    uint4 vectors[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (first + i < params.x_length) vectors[i] = __ldcg(row + first + i);
    }
    Eight wide[kVectors];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      wide[i] = params.first.fp16 ? Eight::unpack<Fp16>(vectors[i]) : Eight::unpack<Bf16>(vectors[i]);
      largest = fmaxf(largest, fused::largest_size(wide[i]));
    }
    scale = e4m3_scale_for(fused::across_lanes<kLanes>(largest, fused::Larger{}));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) values[i] = pack_e4m3(wide[i], fast_reciprocal(scale));
  }
};

}  // namespace fastbackend::experts
