// The warps that feed the Hopper GEMM's ring with weights and with tokens.
#pragma once

#include "common/ring.cuh"
#include "gemm/tiles/cluster_place.cuh"

namespace fastbackend::gemm {

__device__ inline ptx::Barrier inputs_barrier(const Ring& ring) {
  return {ring.barriers + Ring::barrier_bytes(kMaxStages)};
}

// Constant weights start to fill the ring while the previous kernel drains, which keeps the memory bus busy in between.
// Until it ends they go at a measured pace, because the tokens for the first step will queue behind them.
__device__ inline void hold_back(const Ring& ring, int bytes) {
  constexpr int kBytesPerCycle = 32;
  const uint32_t start = clock();
  const auto early = [&] { return static_cast<uint32_t>(clock()) - start < bytes / kBytesPerCycle; };
  while (ptx::uniform(!inputs_barrier(ring).has_completed(0) && early())) {
  }
}

// The loop limits the speed of small tiles. So it has no branch, and the whole warp runs it, which lets the compiler
// keep it in the uniform registers that TMA reads. `weight_bytes`, of a stage, is a constant once this is inlined.
//
// `source` has `start_of(origin, column)`, whose x is that column of x in units of 16 bits, and `copy(at, ring)`,
// which arrives once on the slot's barrier.
template <bool kWeights, int kStepSlabs, class Source, class Tiles>
__device__ __forceinline__ void load(const Source& source, int weight_bytes, const Params& params, const Tiles& tiles,
                                     const ClusterPlace& place, Ring ring) {
  constexpr int kColumns = kStepSlabs * kSlabColumns;
  const Range columns = {place.steps.begin * kColumns, place.steps.end * kColumns};
  const auto start_of = [&](int unit) { return source.start_of(tiles.origin(unit, place.member), columns.begin); };

  int4 at = start_of(place.cluster);
  const auto load_until = [&](int end, bool paced) {
#pragma unroll 1
    for (; at.x < end; at.x += kColumns, ring.advance()) {
      ring.wait_until_empty("an empty GEMM stage");
      if (ptx::elect_one()) source.copy(at, ring);
      if (paced) hold_back(ring, weight_bytes);
    }
  };

  if (kWeights && params.constant_weight) {
    load_until(lesser(columns.end, columns.begin + ring.slots * kColumns), true);
  } else if (!params.is_tail) {
    ptx::wait_for_previous_kernel();
  }
  if (!kWeights && ptx::elect_one()) inputs_barrier(ring).arrive();
  for (int unit = place.cluster; unit < tiles.units(); at = start_of(unit)) {
    unit += params.clusters;
    if (!kWeights && unit >= tiles.units()) {
      load_until(columns.end - params.release_lead * kColumns, false);
      ptx::release_next_kernel();
    }
    load_until(columns.end, false);
  }

  // A tail needs nothing from the launch before it, but what follows takes its end for the end of both.
  if (params.is_tail) ptx::wait_for_previous_kernel();
  // The rest of the group signals this CTA's barriers, so it must outlive their last arrivals.
  if (kWeights && params.config.multicast) {
    for (int i = 0; i < ring.slots; ++i, ring.advance()) ring.wait_until_empty("the group's last stages");
  }
}

}  // namespace fastbackend::gemm
