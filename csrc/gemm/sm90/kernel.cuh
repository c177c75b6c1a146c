// The Hopper GEMM: persistent and warp-specialized, for any format. A step of K fills one stage of its ring.
//
//   Role      Warps                              Work
//   multiply  as many as the format asks for     the format's MMAs on a warpgroup's part of the tile, then the epilogue
//   load      the next 2: weights, tokens        TMA loads of one operand into the ring
//   scales    one more, if the format has them   copies each step's scales into the ring
//
//   Barrier      Signalled by                                  Lets
//   stage full   both loaders, their bytes, and any scales     multiply read the stage
//   stage empty  each multiply warpgroup of the whole group    the loaders refill it
//   inputs       the token loader, after the previous kernel   the weight loader stop holding back
//   hand-over    the first warpgroup, at its last step         the second start its last two (named; gated only)
//
// A cluster is `splits` parts of K times a group of tiles that share operands; either factor may be 1.
#pragma once

#include <iterator>

#include "gemm/epilogue/reduce.cuh"
#include "gemm/formats/format.h"
#include "gemm/sm90/load.cuh"
#include "gemm/sm90/run.cuh"
#include "gemm/sm90/slab.cuh"

namespace fastbackend::gemm {

// A stage is the format's weights, and then the slabs of tokens.
template <class F>
FB_ANYWHERE constexpr int operand_bytes(TileShape tile) {
  return F::weight_bytes(tile) + F::step_slabs(tile) * tile.tokens * kSlabRowBytes;
}

template <class F, int kRows, int kTokens, bool kWeights, bool kMulticast>
__device__ __forceinline__ void load_from(const Params& params, const ClusterPlace& place, uint32_t shared, Ring ring) {
  constexpr TileShape kTile{kRows, kTokens};
  constexpr int kStepSlabs = F::step_slabs(kTile);
  using Source = std::conditional_t<kWeights, typename F::template Weights<kMulticast, kStepSlabs>,
                                    typename F::template Tokens<kMulticast, kStepSlabs>>;
  constexpr int kWeightBytes = F::weight_bytes(kTile), kStageBytes = operand_bytes<F>(kTile);
  static_assert(kWeightBytes % 1024 == 0, "a swizzled slab must start on a multiple of 1024 bytes");
  const auto& tiles = F::tiles(params);
  const Source source(kTile, params, tiles, place, shared + (kWeights ? 0 : kWeightBytes), kStageBytes);
  load<kWeights, kStepSlabs>(source, kWeightBytes, params, tiles, place, ring);
}

template <class F, int kRows, int kTokens, bool kWeights>
__device__ __forceinline__ void load_operand(const Params& params, const ClusterPlace& place, uint32_t shared,
                                             Ring ring) {
  (kWeights ? params.config.weight_sharers() : params.config.token_sharers()) > 1
      ? load_from<F, kRows, kTokens, kWeights, true>(params, place, shared, ring)
      : load_from<F, kRows, kTokens, kWeights, false>(params, place, shared, ring);
}

template <class F, int kRows, int kTokens>
__device__ void multiply(const Params& params, const ClusterPlace& place, uint32_t shared, Ring ring, int warp) {
  using Sums = typename F::template Sums<kRows, kTokens>;
  constexpr TileShape kTile{kRows, kTokens};
  constexpr int kWeightBytes = F::weight_bytes(kTile);
  const int tokens = F::kRunsShort && kTile.can_run_short() ? params.config.tile.tokens : kTokens;
  Sums output{shared + ring.slots * operand_bytes<F>(kTile)};
  float sums[Sums::kCount] = {};

  // The gate's epilogue is long. So the second warpgroup lets the first get a step ahead as a tile ends, and part of
  // each one's epilogue falls under the other's MMAs. With more steps than stages, the first cannot lap the second.
  const bool staggers = params.gated && !params.reduces && place.steps.size() > kMaxStages;
  // An MMA completes for its whole warpgroup, so each CTA of the group hears from one thread of it.
  const int releaser = ptx::lane() * 4 + warp % 4;
  const Run run = {shared,
                   ptx::Operand::at(shared + warp / 4 * Sums::kWarpgroupRows * kSlabRowBytes),
                   ptx::Operand::at(shared + kWeightBytes + warp / 4 * Sums::kWarpgroupTokens * kSlabRowBytes),
                   place.steps.size(),
                   staggers ? place.steps.size() - 1 - warp / 4 : -1,
                   releaser < 1 << params.group_shift,
                   (place.split << params.group_shift) + releaser};

  if (!params.is_tail) ptx::wait_for_previous_kernel();
  const auto& tiles = F::tiles(params);
  for (int unit = place.cluster; unit < tiles.units(); unit += params.clusters) {
    const TileOrigin origin = tiles.origin(unit, place.member);
    F::template multiply<kRows, kTokens>(params, sums, run, origin, ring, warp);

    if (params.reduces) {
      return reduce_tile<Sums, F::kCanQuantize>(params, sums, shared, origin, warp, place.split, place.member);
    } else if (!params.gated) {
      output.template store<Output::kPlain>(params, sums, origin, tokens, warp);
    } else if (!F::kCanQuantize || !(params.out_scale || (Sums::kHoldsBlocks && params.out_blocks.scales))) {
      output.template store<Output::kGated>(params, sums, origin, tokens, warp);
    } else if constexpr (F::kCanQuantize) {
      output.template store<Output::kGatedE4m3>(params, sums, origin, tokens, warp);
    }
  }
  ptx::wait_for_tma_stores();
}

FB_ANYWHERE constexpr int registers_at_launch(Footprint footprint) {
  return lesser(footprint.registers, footprint.even_registers());
}

template <class F, int kRows, int kTokens>
__global__ void __maxnreg__(registers_at_launch(F::footprint({kRows, kTokens})))
    gemm_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char memory[];
  constexpr Footprint kFootprint = F::footprint({kRows, kTokens});
  constexpr int kMultiplyWarps = kFootprint.multiply_warps,
                kLoaderRegisters = lesser(kFootprint.loader_registers(), 40);
  static_assert(kLoaderRegisters >= 24);
  const uint32_t shared = ptx::shared_address(memory);
  const Ring ring{shared + params.barriers, params.config.stages};
  const int warp = ptx::warp();
  const ClusterPlace place(params);

  if (ptx::elect_one()) {
    if (warp < kMultiplyWarps) {
#pragma unroll 1
      for (int slot = warp; slot < ring.slots; slot += kMultiplyWarps)
        ring.init_slot(slot, 2 + 32 * F::kStagesScales, (kMultiplyWarps / 4) << params.group_shift);
    } else if (warp == kMultiplyWarps) {
      ptx::prefetch_map(params.weight_map);
      if (F::kHasHeaders) ptx::prefetch_map(params.header_map);
      inputs_barrier(ring).init(1);
    } else {
      ptx::prefetch_map(params.x_map);
      if (!params.reduces) ptx::prefetch_map(params.out_map);
    }
    ptx::fence_barrier_init();
  }
  __syncthreads();
  if (params.config.multicast) ptx::cluster_meet();

  if (warp >= kMultiplyWarps) {
    if constexpr (kFootprint.moves_registers()) ptx::shrink_registers<kLoaderRegisters>();
    if (kFootprint.threads() == 32 * (kMultiplyWarps + 2) || warp < kMultiplyWarps + 2) {
      warp == kMultiplyWarps ? load_operand<F, kRows, kTokens, true>(params, place, shared, ring)
                             : load_operand<F, kRows, kTokens, false>(params, place, shared, ring);
    } else if constexpr (F::kStagesScales) {
      if (warp == kMultiplyWarps + 2) F::template Scales<kRows, kTokens>::load(params, F::tiles(params), place, ring);
    }
    if (params.reduces) ptx::cluster_share_memory();
  } else {
    if constexpr (kFootprint.moves_registers()) ptx::grow_registers<kFootprint.registers>();
    multiply<F, kRows, kTokens>(params, place, shared, ring, warp);
  }
  // No CTA may leave while another can still read its partial sums.
  if (params.config.splits > 1) ptx::cluster_meet();
}

template <class F, size_t kIndex = 0>
void launch_tile(const Params& params, Queue queue) {
  constexpr TileShape kTile = F::kTiles[kIndex];
  const Config& config = params.config;
  if constexpr (kIndex + 1 < std::size(F::kTiles)) {
    if (config.tile.of_kernel() != kTile) return launch_tile<F, kIndex + 1>(params, queue);
  }
  const Grid grid = {params.clusters * config.cluster(), F::footprint(kTile).threads(), params.barriers + kBarrierBytes,
                     config.cluster()};
  launch<gemm_kernel<F, kTile.rows, kTile.tokens>>(grid, params, queue);
}

// Compiles a format's kernels, and describes them to the host.
template <class F>
constexpr Format compile_format(const char* name) {
  constexpr auto holds_blocks = [](TileShape tile) {
    return F::kCanQuantize && F::template Sums<OutputBlocks::kRows, 64>::kHoldsBlocks &&
           tile.rows == OutputBlocks::kRows;
  };
  return {name,         F::kTiles,    F::kRunsShort, F::step_slabs, F::takes,
          holds_blocks, F::footprint, F::weight_map, launch_tile<F>};
}

}  // namespace fastbackend::gemm
