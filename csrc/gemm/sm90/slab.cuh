// Slabs, whose rows have 128 bytes, as a source for `load`. The CTAs that share them each load an equal part, and
// multicast it.
#pragma once

#include "common/ring.cuh"
#include "gemm/tiles/cluster_place.cuh"
#include "ptx/tma.cuh"

namespace fastbackend::gemm {

template <bool kWeights, bool kMulticast, int kStepSlabs>
struct Slab {
  const Params& params;
  int slab_bytes, stage_bytes, skipped, sharers, bytes;
  uint32_t first_stage;
  ptx::CachePolicy policy;

  // `slab` is where the rows lie in the first stage.
  template <class Tiles>
  __device__ __forceinline__ Slab(TileShape tile, const Params& params, const Tiles& tiles, const ClusterPlace& place,
                                  uint32_t slab, int stage_bytes)
      : params(params), slab_bytes((kWeights ? tile.rows : tile.tokens) * kSlabRowBytes), stage_bytes(stage_bytes) {
    const int height = params.config.token_sharers();  // of the group, in tiles
    const int down = place.member & (height - 1), across = place.member >> tiles.member_shift;
    // Where the tokens do not divide evenly, the last share overlaps the one before.
    const int last_share = lesser(params.config.tile.tokens, params.m) - params.token_share;
    skipped = !kMulticast ? 0 : kWeights ? across * tile.rows / 2 : lesser(down * params.token_share, last_share);
    sharers = kWeights ? place.weight_sharers(params) : place.token_sharers(params);
    first_stage = slab + skipped * kSlabRowBytes;
    bytes = (kWeights ? tile.rows : params.token_share * (kMulticast ? height : 1)) * kSlabRowBytes;
    policy = ptx::CachePolicy::for_data(kWeights && tiles.reads_weights_once());
  }

  __device__ __forceinline__ int4 start_of(TileOrigin origin, int column) const {
    const int row = (kWeights ? origin.row : origin.token) + skipped;
    return kWeights && params.gated ? int4{column, 0, 0, row >> 4} : int4{column, row, 0, 0};
  }

  __device__ __forceinline__ void copy(int4 at, const Ring& ring) const {
    const CUtensorMap& map = kWeights ? params.weight_map : params.x_map;
    const uint32_t to = first_stage + ring.slot * stage_bytes;
    ring.full().arrive_expecting(kStepSlabs * bytes);
#pragma unroll
    for (int i = 0; i < kStepSlabs; ++i, at.x += kSlabColumns) {
      kMulticast ? ptx::tma_multicast(to + i * slab_bytes, map, at, ring.full(), policy, sharers)
                 : ptx::tma_load(to + i * slab_bytes, map, at, ring.full(), policy);
    }
  }
};

}  // namespace fastbackend::gemm
