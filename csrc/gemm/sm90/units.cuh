// A packed weight's units, as a source for `load`. Two CTAs that share them each load half, and multicast it.
#pragma once

#include "common/ring.cuh"
#include "gemm/tiles/cluster_place.cuh"
#include "ptx/tma.cuh"

namespace fastbackend::gemm {

template <bool kMulticast, int kStepSlabs>
struct Units {
  const Params& params;
  int stage_bytes, skipped, sharers, bytes;
  uint32_t first_stage;
  ptx::CachePolicy policy;

  template <class Tiles>
  __device__ __forceinline__ Units(TileShape tile, const Params& params, const Tiles& tiles, const ClusterPlace& place,
                                   uint32_t stage, int stage_bytes)
      : params(params), stage_bytes(stage_bytes) {
    const int unit_bytes = params.packing.granules.run_bytes(kStepSlabs);
    skipped = kMulticast ? (place.member >> tiles.member_shift) * tile.rows / 2 : 0;
    sharers = place.weight_sharers(params);
    first_stage = stage + skipped / kUnitRows * unit_bytes;
    bytes = tile.rows / kUnitRows * unit_bytes;
    policy = ptx::CachePolicy::for_data(tiles.reads_weights_once());
  }

  __device__ __forceinline__ int4 start_of(TileOrigin origin, int column) const {
    return {column, 0, (origin.row + skipped) >> (params.gated ? 4 : 3), 0};
  }

  __device__ __forceinline__ void copy(int4 at, const Ring& ring) const {
    const uint32_t slab = static_cast<uint32_t>(at.x) / kSlabColumns;
    const auto [granule_bytes, between] = params.packing.granules;
    at.x = slab * (granule_bytes >> 3) + slab / 2 * (between >> 3);  // the map counts 8-byte words
    const uint32_t to = first_stage + ring.slot * stage_bytes;
    ring.full().arrive_expecting(bytes);
    kMulticast ? ptx::tma_multicast(to, params.weight_map, at, ring.full(), policy, sharers)
               : ptx::tma_load(to, params.weight_map, at, ring.full(), policy);
  }
};

}  // namespace fastbackend::gemm
