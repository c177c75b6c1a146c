// A packed weight's units, as a source for `load`. A stage gets each unit's granules, and then the headers as they lie
// in memory. Two CTAs that share their weights each multicast half of the granules, and load their own headers.
#pragma once

#include "common/ring.cuh"
#include "gemm/tiles/cluster_place.cuh"
#include "ptx/tma.cuh"

namespace fastbackend::gemm {

template <int kGranuleBytes, bool kMulticast, int kStepSlabs>
struct Units {
  static constexpr int kUnitBytes = kStepSlabs * kGranuleBytes;

  const Params& params;
  int stage_bytes, units, skipped, sharers, bytes;
  uint32_t first_stage;
  ptx::CachePolicy policy;

  template <class Tiles>
  __device__ __forceinline__ Units(TileShape tile, const Params& params, const Tiles& tiles, const ClusterPlace& place,
                                   uint32_t stage, int stage_bytes)
      : params(params), stage_bytes(stage_bytes), units(tile.rows / kUnitRows), first_stage(stage) {
    skipped = kMulticast ? (place.member >> tiles.member_shift) * units / 2 : 0;
    sharers = place.weight_sharers(params);
    bytes = units * params.packing.granules.unit_bytes(kStepSlabs);
    policy = ptx::CachePolicy::for_data(tiles.reads_weights_once());
  }

  // The maps count 8-byte words, and with a gate pairs of units. y is for the headers, and z for the granules.
  __device__ __forceinline__ int4 start_of(TileOrigin origin, int column) const {
    const int unit = origin.row >> 3;
    return {column, (unit >> params.gated) * (params.packing.granules.header_bytes >> 3),
            (unit + skipped) >> params.gated, 0};
  }

  __device__ __forceinline__ void copy(int4 at, const Ring& ring) const {
    const int slab = static_cast<uint32_t>(at.x) / kSlabColumns;
    const int4 granule = {slab * (kGranuleBytes / 8), 0, at.z, 0};
    const uint32_t stage = first_stage + ring.slot * stage_bytes, to = stage + skipped * kUnitBytes;
    ring.full().arrive_expecting(bytes);
    kMulticast ? ptx::tma_multicast(to, params.weight_map, granule, ring.full(), policy, sharers)
               : ptx::tma_load(to, params.weight_map, granule, ring.full(), policy);
    ptx::tma_load(stage + units * kUnitBytes, params.header_map,
                  {at.y, 0, slab >> params.packing.granules.header_shift}, ring.full(), policy);
  }
};

}  // namespace fastbackend::gemm
