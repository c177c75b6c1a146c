// The Hopper GEMM: persistent and warp-specialized. One step is 128 bytes of K.
//
//   Role      Warps                         Work
//   multiply  4 for each 64 weight rows     wgmma on its rows and all of the tile's tokens, then the epilogue
//   load      the last 2: weights, tokens   TMA loads of one operand into the ring
//
//   Barrier      Signalled by                                  Lets
//   stage full   both loaders, and their bytes                 multiply read the stage
//   stage empty  each multiply warpgroup of the whole group    the loaders refill it
//   inputs       the token loader, after the previous kernel   the weight loader stop holding back
//   hand-over    the first warpgroup, at its last step         the second start its last two (named; gated only)
//
// A cluster is `splits` parts of K times a group of tiles that share operands; either factor may be 1.
// The CTAs that share an operand each load an equal part of it, and multicast that to all of them.
#pragma once

#include <iterator>

#include "common/e4m3.cuh"
#include "common/ring.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/seat.cuh"
#include "gemm/sm90/scales.cuh"
#include "ptx/wgmma.cuh"

namespace fastbackend::gemm {

__device__ inline ptx::Barrier inputs_barrier(const Ring& ring) {
  return {ring.barriers + Ring::barrier_bytes(kMaxStages)};
}

// Constant weights start to fill the ring while the previous kernel drains, which keeps the memory bus busy in between.
// Until it ends they go at a measured pace, because the tokens for the first step will queue behind them.
__device__ inline void hold_back(const Ring& ring, int rows) {
  constexpr int kCyclesPerRow = 4;
  const uint32_t start = clock();
  const auto early = [&] { return static_cast<uint32_t>(clock()) - start < kCyclesPerRow * rows; };
  while (ptx::uniform(!inputs_barrier(ring).has_completed(0) && early())) {
  }
}

// The loop limits the speed of small tiles. So it has no branch, and the whole warp runs it, which lets the compiler
// keep it in the uniform registers that TMA reads. `tile` becomes a constant once this is inlined.
template <bool kWeights, bool kMulticast>
__device__ __forceinline__ void load(TileShape tile, const Params& params, const Seat& seat, uint32_t shared,
                                     Ring ring) {
  const CUtensorMap& map = kWeights ? params.weight_map : params.x_map;
  const int height = params.config.token_sharers();  // of the group, in tiles
  const int down = seat.member & (height - 1), across = seat.member >> params.order.member_shift;
  // Where the tokens do not divide evenly, the last share overlaps the one before.
  const int last_share = lesser(params.config.tile.tokens, params.m) - params.token_share;
  const int skipped = !kMulticast ? 0
                      : kWeights  ? across * tile.rows / 2
                                  : lesser(down * params.token_share, last_share);
  const int sharers = kWeights ? (1 + (1 << height)) << down : ((1 << height) - 1) << (seat.member - down);
  const uint32_t first_stage = shared + ((kWeights ? 0 : tile.rows) + skipped) * kSlabRowBytes;
  const int bytes = (kWeights ? tile.rows : params.token_share * (kMulticast ? height : 1)) * kSlabRowBytes;
  const auto policy = ptx::CachePolicy::for_data(kWeights && params.order.token_units <= 2);
  const Range columns = {seat.steps.begin * kSlabColumns, seat.steps.end * kSlabColumns};
  const auto start_of = [&](int unit) {
    const TileOrigin origin = params.order.origin(unit, seat.member);
    const int row = (kWeights ? origin.row : origin.token) + skipped;
    return kWeights && params.gated ? int4{columns.begin, 0, 0, row >> 4} : int4{columns.begin, row, 0, 0};
  };

  int4 at = start_of(seat.cluster);
  const auto load_until = [&](int end, bool paced) {
#pragma unroll 1
    for (; at.x < end; at.x += kSlabColumns, ring.advance()) {
      const uint32_t to = first_stage + ring.slot * tile.stage_bytes();
      ring.wait_until_empty("an empty GEMM stage");
      if (ptx::elect_one()) {
        ring.full().arrive_expecting(bytes);
        kMulticast ? ptx::tma_multicast(to, map, at, ring.full(), policy, sharers << (seat.split << params.group_shift))
                   : ptx::tma_load(to, map, at, ring.full(), policy);
      }
      if (paced) hold_back(ring, tile.rows);
    }
  };

  if (kWeights && params.constant_weight) {
    load_until(lesser(columns.end, columns.begin + ring.slots * kSlabColumns), true);
  } else if (!params.is_tail) {
    ptx::wait_for_previous_kernel();
  }
  if (!kWeights && ptx::elect_one()) inputs_barrier(ring).arrive();
  for (int unit = seat.cluster; unit < params.order.units(); at = start_of(unit)) {
    unit += params.clusters;
    if (!kWeights && unit >= params.order.units()) {
      load_until(columns.end - params.release_lead * kSlabColumns, false);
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

template <bool kWeights>
__device__ __forceinline__ void load(TileShape tile, const Params& params, const Seat& seat, uint32_t shared,
                                     Ring ring) {
  (kWeights ? params.config.weight_sharers() : params.config.token_sharers()) > 1
      ? load<kWeights, true>(tile, params, seat, shared, ring)
      : load<kWeights, false>(tile, params, seat, shared, ring);
}

// Steps that one warpgroup sums in its tensor cores.
struct Run {
  ptx::Operand weights, tokens;  // in the first stage
  int steps;
  int hand_over;  // the step, or -1
  bool releases;  // whether this lane tells a CTA that a stage is empty
  int released;   // and which
};

// Multiplies the first kWidth tokens of each stage.
template <class Input, int kRows, int kTokens, int kWidth>
__device__ __forceinline__ void multiply_run(float (&all_sums)[kTokens / 2], const Run& run, Ring& ring, int warp) {
  // MMAs left in flight hold their stage longer. That pays only where a step is too short to hide the gap after it.
  // The scales of a tall e4m3 tile make ptxas serialize them.
  constexpr int kInFlight = kTokens >= 48 && kRows * kTokens <= 128 * 96 && (kRows <= 128 || sizeof(Input) == 2);
  auto& sums = reinterpret_cast<float (&)[kWidth / 2]>(all_sums);
  const auto release = [&](const Ring& stage) {
    if (run.releases) stage.empty().arrive_in(run.released);
  };

  Ring previous = ring;
  ptx::pin(sums);
#pragma unroll 1
  for (int step = 0; step < run.steps; ++step, ring.advance()) {
    if (kRows == 128 && kTokens >= 192 && step == run.hand_over) {
      warp < 4 ? ptx::named_arrive(kAllConsumers, 2 * kRows) : ptx::named_sync(kAllConsumers, 2 * kRows);
    }
    ring.wait_until_full("a full GEMM stage");
    const int stage = ring.slot * TileShape{kRows, kTokens}.stage_bytes();
    ptx::wgmma_begin();
#pragma unroll
    for (int bytes = 0; bytes < kSlabRowBytes; bytes += 32) {
      ptx::wgmma<Input>(sums, run.weights + stage + bytes, run.tokens + stage + bytes, step > 0 || bytes > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<kInFlight>();
    if (step >= kInFlight) release(kInFlight ? previous : ring);
    previous = ring;
  }
  if constexpr (kInFlight) ptx::wgmma_wait<0>(), release(previous);
  ptx::pin(sums);
}

// Only this short loop is compiled for each type and width, and the rest of a kernel once for all.
template <bool kE4m3, int kRows, int kTokens>
__device__ __forceinline__ void multiply_run(const Params& params, float (&sums)[kTokens / 2], const Run& run,
                                             Ring& ring, int warp) {
  const auto with_type = [&]<class Input>(Input) {
    if constexpr (TileShape{kRows, kTokens}.can_run_short()) {
      if (params.config.tile.tokens < kTokens)
        return multiply_run<Input, kRows, kTokens, kTokens - 8>(sums, run, ring, warp);
    }
    multiply_run<Input, kRows, kTokens, kTokens>(sums, run, ring, warp);
  };
  if constexpr (kE4m3) {
    with_type(E4m3{});
  } else {
    params.fp16 ? with_type(Fp16{}) : with_type(Bf16{});
  }
}

// Sums e4m3 products in short runs, and adds those up in fp32. Block scales need a run for each step.
template <int kRows, int kTokens>
__device__ __forceinline__ void promote_runs(const Params& params, float (&sums)[kTokens / 2], Run run, Range steps,
                                             TileOrigin origin, Ring& ring, int warp) {
  const int longest = params.in_blocks() ? 1 : kPromotedSteps;
  TileScales<kTokens> scales;
  float products[kTokens / 2] = {};
#pragma unroll 1
  for (int step = steps.begin; step < steps.end; step += longest) {
    if (params.in_blocks()) scales.load(params, origin, warp, step);
    run.steps = lesser(longest, steps.end - step);
    multiply_run<true, kRows, kTokens>(params, products, run, ring, warp);
    if (params.in_blocks()) {
      scales.for_each([&](int i, float factor) { sums[i] = fmaf(products[i], factor, sums[i]); });
    } else {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[i] += products[i];
    }
  }
}

template <bool kE4m3, int kRows, int kTokens>
__device__ void multiply(const Params& params, const Seat& seat, uint32_t shared, Ring ring, int warp) {
  constexpr TileShape kTile{kRows, kTokens};
  constexpr bool kPromotes = kE4m3 && kTile.promotes();
  const bool scales_at_end = kE4m3 && !(kPromotes && params.in_blocks());
  const int tokens = kTile.can_run_short() ? params.config.tile.tokens : kTokens;
  TileStore<kRows, kTokens> output{shared + ring.slots * kTile.stage_bytes()};
  TileScales<kTokens> scales;
  float sums[kTokens / 2] = {};

  // The gate's epilogue is long. So the second warpgroup lets the first get a step ahead as a tile ends, and part of
  // each one's epilogue falls under the other's MMAs. With more steps than stages, the first cannot lap the second.
  const bool staggers = params.gated && !params.reduces && seat.steps.size() > kMaxStages;
  // An MMA completes for its whole warpgroup, so each CTA of the group hears from one thread of it.
  const int releaser = ptx::lane() * 4 + warp % 4;
  const Run run = {ptx::Operand::at(shared + warp / 4 * 64 * kSlabRowBytes),
                   ptx::Operand::at(shared + kTile.weight_bytes()),
                   seat.steps.size(),
                   staggers ? seat.steps.size() - 1 - warp / 4 : -1,
                   releaser < 1 << params.group_shift,
                   (seat.split << params.group_shift) + releaser};

  if (!params.is_tail) ptx::wait_for_previous_kernel();
  for (int unit = seat.cluster; unit < params.order.units(); unit += params.clusters) {
    const TileOrigin origin = params.order.origin(unit, seat.member);
    if (scales_at_end) scales.load(params, origin, warp, 0);
    // The tallest tiles need no zeros, but these free their registers for the loads above.
#pragma unroll
    for (int i = 0; kE4m3 && (kPromotes || kRows == 256) && i < kTokens / 2; ++i) sums[i] = 0;
    if constexpr (kPromotes) {
      promote_runs<kRows, kTokens>(params, sums, run, seat.steps, origin, ring, warp);
    } else {
      multiply_run<kE4m3, kRows, kTokens>(params, sums, run, ring, warp);
    }
    if (scales_at_end) scales.for_each([&](int i, float factor) { sums[i] *= factor; });

    if (params.reduces) {
      return reduce_tile<kRows, kTokens, kE4m3>(params, sums, shared, origin, warp, seat.split, seat.member);
    } else if (!params.gated) {
      output.template store<Output::kPlain>(params, sums, origin, tokens, warp);
    } else if (!kE4m3 || !params.out_scale) {
      output.template store<Output::kGated>(params, sums, origin, tokens, warp);
    } else if constexpr (kE4m3) {
      output.template store<Output::kGatedE4m3>(params, sums, origin, tokens, warp);
    }
  }
  ptx::wait_for_tma_stores();
}

// Narrow tiles leave half of an SM's registers to the kernel before or after.
FB_ANYWHERE constexpr int register_limit(bool e4m3, TileShape tile) {
  const int warps_per_scheduler = tile.warpgroups() + 1;
  const int whole_sm = 512 / warps_per_scheduler / 8 * 8;
  const int columns = e4m3 && tile.promotes() ? 2 * tile.tokens : tile.tokens;
  return lesser(whole_sm, columns <= 64 ? 80 : tile.rows == 64 && columns <= 128 ? 128 : 168);
}

template <bool kE4m3, int kRows, int kTokens>
__global__ void __maxnreg__(register_limit(kE4m3, TileShape{kRows, kTokens}))
    gemm_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char memory[];
  constexpr int kMultiplyWarps = kRows / 16;
  const uint32_t shared = ptx::shared_address(memory);
  const Ring ring{shared + params.barriers, params.config.stages};
  const int warp = ptx::warp();
  const Seat seat(params);

  if (ptx::elect_one()) {
    if (warp < kMultiplyWarps) {
#pragma unroll 1
      for (int slot = warp; slot < ring.slots; slot += kMultiplyWarps)
        ring.init_slot(slot, 2, (kRows / 64) << params.group_shift);
    } else if (warp == kMultiplyWarps) {
      ptx::prefetch_map(params.weight_map);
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
    warp == kMultiplyWarps ? load<true>({kRows, kTokens}, params, seat, shared, ring)
                           : load<false>({kRows, kTokens}, params, seat, shared, ring);
    if (params.reduces) ptx::cluster_share_memory();
  } else {
    multiply<kE4m3, kRows, kTokens>(params, seat, shared, ring, warp);
  }
  // No CTA may leave while another can still read its partial sums.
  if (params.config.splits > 1) ptx::cluster_meet();
}

template <bool kE4m3, size_t kIndex = 0>
void launch_tile(const Params& params, Queue queue) {
  constexpr TileShape kTile = kTileShapes[kIndex];
  const Config& config = params.config;
  if constexpr (kIndex + 1 < std::size(kTileShapes)) {
    if (config.tile.of_kernel() != kTile) return launch_tile<kE4m3, kIndex + 1>(params, queue);
  }
  const Grid grid = {params.clusters * config.cluster(), kTile.threads(), params.barriers + kBarrierBytes,
                     config.cluster()};
  launch<gemm_kernel<kE4m3, kTile.rows, kTile.tokens>>(grid, params, queue);
}

template <bool kE4m3>
void launch_sm90(const Params& params, Queue queue) {
  launch_tile<kE4m3>(params, queue);
}

}  // namespace fastbackend::gemm
