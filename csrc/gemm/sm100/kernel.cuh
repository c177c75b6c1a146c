// The Blackwell GEMM: a pair of CTAs shares each MMA, and stays resident by cancelling pairs that have not started.
// One step is 64 of K. This kernel has not yet run on hardware: docs/blackwell.md says how it is checked.
//
//   Role      Warps                    Work
//   store     0-7                      moves 16 weight rows each from TMEM to registers, then the epilogue
//   load      8 (weights), 9 (tokens)  TMA loads of this CTA's half of one operand
//   multiply  10, in the leader        issues the pair's MMAs
//   schedule  11, in the leader        asks for the next unit, one ahead
//
//   Barrier       In          Signalled by                                     Lets
//   stage full    the leader  its two loaders, and the bytes of both CTAs      multiply read the stage
//   stage empty   both        the MMAs' completion                             the loaders refill it
//   sums full     both        the completion of a tile's last MMA              store read the buffer
//   sums empty    the leader  every store warp of both                         multiply overwrite it
//   ticket full   both        schedule, and the answer's bytes                 every role read its next unit
//   ticket empty  the leader  multiply, every store and load warp of both      schedule ask again
//
// A cluster is `splits` parts of K times a pair, whose leader is its even CTA. Only a lone pair takes further units.
#pragma once

#include <iterator>

#include "common/ring.cuh"
#include "gemm/epilogue/reduce.cuh"
#include "gemm/epilogue/rows_by_tokens.cuh"
#include "gemm/sm100/shape.h"
#include "gemm/tiles/cluster_place.cuh"
#include "ptx/launch_control.cuh"
#include "ptx/tcgen05.cuh"

namespace fastbackend::gemm::sm100 {

constexpr int kStoreWarps = kRows / 16;
enum Warp { kWeightWarp = kStoreWarps, kTokenWarp, kMultiplyWarp, kScheduleWarp, kWarps };

struct Pair : ClusterPlace {
  uint32_t shared;
  Control& control;
  int stages;

  __device__ Pair(const Params& params, char* memory, Layout layout)
      : ClusterPlace(params),
        shared(ptx::shared_address(memory)),
        control(*reinterpret_cast<Control*>(memory + layout.control())),
        stages(layout.stages()) {}

  __device__ int leader() const { return 2 * split; }
  __device__ uint32_t answer() const { return ptx::shared_address(control.answer); }
  __device__ Ring stage_ring() const { return {ptx::shared_address(control.stage_barriers), stages}; }
  __device__ Ring sum_ring() const { return {ptx::shared_address(control.sum_barriers), 2}; }
  __device__ Ring ticket_ring() const { return {ptx::shared_address(control.ticket_barriers), 1}; }
};

// Calls `work(unit)` for the cluster's own unit, and then for each one that it cancels. Run by a whole warp.
template <class Work>
__device__ inline void for_each_unit(const Params& params, const Pair& pair, Work work) {
  Ring tickets = pair.ticket_ring();
#pragma unroll 1
  for (int unit = pair.cluster; unit >= 0; tickets.advance()) {
    work(unit);
    if (!params.cancels) return;
    tickets.wait_until_full("the next GEMM tile");
    unit = ptx::uniform(ptx::cancelled_block(pair.answer()) >> 1);
    // The next answer comes through the async proxy.
    ptx::fence_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) tickets.empty().arrive_in(pair.leader());
  }
}

// Run by one thread.
__device__ inline void schedule(const Pair& pair) {
  // Until then some SMs are still taken, and the units that would start on them are better left to them.
  ptx::wait_for_previous_kernel();
  Ring tickets = pair.ticket_ring();
  for (bool granted = true; granted; tickets.advance()) {
    tickets.wait_until_empty("the last ticket to be read");
    for (int rank = 0; rank < 2; ++rank) tickets.full().arrive_expecting_in(rank, ptx::kAnswerBytes);
    ptx::try_cancel<true>(pair.answer(), tickets.full());
    tickets.wait_until_full("an answer");
    granted = ptx::cancelled_block(pair.answer()) >= 0;
    ptx::fence_async_proxy();
  }
}

template <int kTokens, bool kWeights>
__device__ void load(const Params& params, const Pair& pair) {
  constexpr Layout kLayout{kTokens};
  constexpr int kBytes = kWeights ? kLayout.tile().weight_bytes() : kLayout.token_bytes();
  const CUtensorMap& map = kWeights ? params.weight_map : params.x_map;
  const auto policy = ptx::CachePolicy::for_data(kWeights && params.tiles.reads_weights_once());
  Ring ring = pair.stage_ring();

  // Constant weights fill the ring while the previous kernel drains. Nothing follows from that without the tokens.
  if (!kWeights || !params.constant_weight) ptx::wait_for_previous_kernel();
  for_each_unit(params, pair, [&](int unit) {
    const TileOrigin origin = params.tiles.origin(unit, pair.member);
    const int row = kWeights ? origin.row : origin.token + pair.member * (kTokens / 2);
    int4 at = kWeights && params.gated ? int4{0, 0, 0, row >> 4} : int4{0, row, 0, 0};
#pragma unroll 1
    for (int step = pair.steps.begin; step < pair.steps.end; ++step, ring.advance()) {
      at.x = step * kSlabColumns;
      ring.wait_until_empty("an empty GEMM stage");
      if (ptx::elect_one()) {
        if (pair.member == 0) ring.full().arrive_expecting(2 * kBytes);
        const int to = kWeights ? kLayout.weights(ring.slot) : kLayout.activations(ring.slot);
        ptx::tma_load_for_pair(pair.shared + to, map, at, ring.full(), pair.leader(), policy);
      }
    }
  });

  if (!kWeights) ptx::release_next_kernel();
  // The MMAs signal this CTA's barriers, so it must outlive their last arrival.
#pragma unroll 1
  for (int i = 0; kWeights && i < ring.slots; ++i, ring.advance()) ring.wait_until_empty("the last GEMM stages");
}

// The whole warp runs the loops, which keeps them in uniform registers. The same lane issues every MMA and commit.
template <class Element, int kTokens>
__device__ void multiply(const Params& params, const Pair& pair, uint32_t tmem) {
  constexpr Layout kLayout{kTokens};
  constexpr uint32_t kShape = kLayout.mma(kDtypeOf<Element>).descriptor();
  Ring ring = pair.stage_ring(), sums = pair.sum_ring();

  for_each_unit(params, pair, [&](int) {
    ptx::wait_for_tmem(sums.empty(), sums.lap ^ 1, "an empty accumulator");
#pragma unroll 1
    for (int step = 0; step < pair.steps.size(); ++step, ring.advance()) {
      ptx::wait_for_tmem(ring.full(), ring.lap, "a full GEMM stage");
      const ptx::SharedTile weights = kLayout.weight_tile(pair.shared, ring.slot);
      const ptx::SharedTile tokens = kLayout.token_tile(pair.shared, ring.slot);
      if (ptx::elect_one()) {
#pragma unroll
        for (int i = 0; i < kSlabColumns / ptx::kMmaDepth; ++i) {
          ptx::mma<2>(tmem + kLayout.sums(sums.slot), weights.columns(i), tokens.columns(i), kShape, step > 0 || i > 0);
        }
        ptx::commit_to_pair(ring.empty(), pair.leader());
      }
    }
    if (ptx::elect_one()) ptx::commit_to_pair(sums.full(), pair.leader());
    sums.advance();
  });
}

template <int kTokens>
__device__ void store(const Params& params, const Pair& pair, uint32_t tmem, int warp) {
  constexpr Layout kLayout{kTokens};
  // Two warps reach the same 32 lanes, and take 16 each. The epilogues number warps by their rows.
  const int part = 2 * (warp % 4) + warp / 4;
  using Sums = RowsByTokens<kRows, kTokens>;
  Sums output{pair.shared + kLayout.staging()};
  Ring ring = pair.sum_ring();

  ptx::wait_for_previous_kernel();
  for_each_unit(params, pair, [&](int unit) {
    const TileOrigin origin = params.tiles.origin(unit, pair.member);
    float sums[kTokens / 2];
    ptx::wait_for_tmem(ring.full(), ring.lap, "a full accumulator");
#pragma unroll
    for (int token = 0; token < kTokens; token += 16) {
      ptx::load_fragment(sums + token / 2, tmem + ptx::tmem_lane(16 * part) + kLayout.sums(ring.slot) + token);
    }
    ptx::wait_for_loads(sums);
    if (ptx::elect_to_signal()) ring.empty().arrive_in(pair.leader());
    ring.advance();

    if (params.reduces) {
      reduce_tile<Sums>(params, sums, pair.shared, origin, part, pair.split, pair.member);
    } else {
      params.gated ? output.template store<Output::kGated>(params, sums, origin, kTokens, part)
                   : output.template store<Output::kPlain>(params, sums, origin, kTokens, part);
    }
  });
  ptx::wait_for_tma_stores();
}

template <class Element, int kTokens>
__global__ void __launch_bounds__(32 * kWarps, 1) gemm_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char memory[];
  constexpr Layout kLayout{kTokens};
  const Pair pair(params, memory, kLayout);
  const int warp = ptx::warp();

  if (warp >= kWeightWarp && ptx::elect_one()) {
    if (warp == kWeightWarp) ptx::prefetch_map(params.weight_map), pair.sum_ring().init(2 * kStoreWarps);
    if (warp == kTokenWarp) ptx::prefetch_map(params.x_map), pair.ticket_ring().init(2 * (kStoreWarps + 2) + 1);
    for (int slot = 0; warp == kMultiplyWarp && slot < pair.stages; ++slot) pair.stage_ring().init_slot(slot, 2, 1);
    ptx::fence_barrier_init();
  }
  ptx::cluster_sync();
  if (warp == kMultiplyWarp) ptx::allocate_tmem<2>(ptx::shared_address(&pair.control.tmem));
  ptx::fence_before_signal();
  ptx::cluster_sync();
  ptx::fence_after_wait();
  const uint32_t tmem = pair.control.tmem;

  if (warp < kStoreWarps) {
    store<kTokens>(params, pair, tmem, warp);
  } else {
    if (warp == kWeightWarp) load<kTokens, true>(params, pair);
    if (warp == kTokenWarp) load<kTokens, false>(params, pair);
    if (warp == kMultiplyWarp && pair.member == 0) multiply<Element, kTokens>(params, pair, tmem);
    if (warp == kScheduleWarp && pair.member == 0 && params.cancels && ptx::elect_one()) schedule(pair);
    __syncwarp();
    if (params.reduces) ptx::cluster_share_memory();
  }

  // No CTA may leave while another can still signal it or read its partial sums.
  ptx::fence_before_signal();
  ptx::cluster_sync();
  ptx::fence_after_wait();
  if (warp == kMultiplyWarp) ptx::free_tmem<2>(tmem);
}

template <class Element, size_t kIndex = 0>
void launch_tile(const Params& params, Queue queue) {
  constexpr Layout kLayout{kTileTokens[kIndex]};
  const Config& config = params.config;
  if constexpr (kIndex + 1 < std::size(kTileTokens)) {
    if (config.tile != kLayout.tile()) return launch_tile<Element, kIndex + 1>(params, queue);
  }
  const Grid grid = {params.clusters * config.cluster(), 32 * kWarps, kLayout.shared_bytes(), config.cluster()};
  launch<gemm_kernel<Element, kLayout.tokens>>(grid, params, queue);
}

}  // namespace fastbackend::gemm::sm100

template <class Element>
void fastbackend::gemm::launch_sm100(const Params& params, Queue queue) {
  sm100::launch_tile<Element>(params, queue);
}
