// The Hopper GEMM over grouped tiles. The formats, their stages and their MMAs are those of gemm/sm90/kernel.cuh.
//
//   Role      Warps                           Work
//   multiply  as many as the format asks for  the format's MMAs, the epilogue, and at the end `finish`
//   weights   the next                        TMA loads of the tile's expert
//   gather    one more, or three              copies of the tile's tokens, and of any scales
//   scales    the last, if e4m3 is unsorted   copies of the weights' scales, while `gather` rounds the token
//
//   Barrier      Signalled by                                        Lets
//   stage full   the weight loader, its bytes, each gathering lane   multiply read the stage
//   stage empty  each multiply warpgroup                             the loaders refill it
//   hand-over    the first warpgroup, at its last step               the second start its last two (named)
#pragma once

#include "experts/sm90/finish.cuh"
#include "experts/sm90/gather.cuh"
#include "experts/sm90/store.cuh"
#include "experts/sm90/unsorted.cuh"
#include "gemm/formats/slabs.cuh"

namespace fastbackend::experts {

using gemm::TileShape;

template <class F>
struct Grouped : F {
  FB_ANYWHERE static constexpr bool rounds_tokens(TileShape tile) {
    return F::kStagesScales && tile.tokens == kUnsortedWidth;
  }

  FB_ANYWHERE static constexpr gemm::Footprint footprint(TileShape tile) {
    gemm::Footprint footprint = F::footprint(tile);
    footprint.load_warps = rounds_tokens(tile) ? 3 : tile.tokens <= 32 ? 2 : 4;
    // Decoding leaves no registers for the next tile's entry.
    if (F::kHasHeaders && tile.tokens == 64) footprint.registers = 128;
    if (F::kHasHeaders && tile.tokens == 192) footprint.registers = 200;
    return footprint;
  }
};

// Calls `use(tile, is_last)` for each of this CTA's. Four lanes hold the next one's entry meanwhile.
template <class F, int kRows, int kTokens, class Use>
__device__ __forceinline__ void for_each_tile(const GroupedParams& params, Use use) {
  if constexpr (kTokens == kUnsortedWidth) return for_each_pair_tile<kRows>(params, use);
  const gemm::GroupedTiles& tiles = params.tiles;
  // A warpgroup's own tokens if it has any, and otherwise the step between the widths of MMAs.
  constexpr int kGrain = greater(F::template Sums<kRows, kTokens>::kWarpgroupTokens, 16);
  const auto word_of = [&](int unit) {
    const int entry = tiles.entry_of(unit);
    return entry < tiles.entries ? __ldcg(reinterpret_cast<const int*>(tiles.bands + entry) + ptx::lane() % 4) : 0;
  };
  int word = word_of(blockIdx.x);
#pragma unroll 1
  for (int unit = blockIdx.x;; unit += gridDim.x) {
    // Unlike a shuffle, this leaves the value in a uniform register.
    const auto field = [&](int index) { return __reduce_add_sync(ptx::kAllLanes, ptx::lane() == index ? word : 0); };
    const gemm::Band band = {field(0), field(1), field(2), field(3)};
    if (band.tokens == 0) break;
    word = word_of(unit + gridDim.x);
    use(tiles.tile_of(unit, band, {kRows, kTokens}, kGrain), [&] { return field(3) == 0; });
  }
}

template <class F, int kRows, int kTokens>
__device__ __forceinline__ void load_weights(const GroupedParams& params, uint32_t shared, Ring ring) {
  constexpr TileShape kTile{kRows, kTokens};
  constexpr int kSlabs = F::step_slabs(kTile), kColumns = kSlabs * kSlabColumns;
  const gemm::Params& first = params.first;
  const typename F::template Weights<false, kSlabs> source(kTile, first, params.tiles, gemm::ClusterPlace(first),
                                                           shared, gemm::operand_bytes<F>(kTile));
  if (!params.sorted_long_ago || !first.constant_weight) ptx::wait_for_previous_kernel();
  for_each_tile<F, kRows, kTokens>(params, [&](GroupedTile tile, auto) {
    // A gated map counts only the rows of gate, each as two.
    tile.origin.row += tile.expert * first.n << first.gated;
#pragma unroll 1
    for (int4 at = source.start_of(tile.origin, 0); at.x < first.steps.size * kColumns;
         at.x += kColumns, ring.advance()) {
      ring.wait_until_empty("an empty stage for an expert's weights");
      if (ptx::elect_one()) source.copy(at, ring);
    }
  });
}

template <class F, int kRows, int kTokens, int kThreads>
__device__ __forceinline__ auto scales_of(const GroupedParams& params, const GroupedTile& tile, int thread) {
  if constexpr (F::kStagesScales) {
    return GatheredScales<typename F::template Scales<kRows, kTokens>, kThreads>(params, tile, thread);
  } else {
    return NoScales(params, tile, thread);
  }
}

template <class F, int kRows, int kTokens, int kWarps>
__device__ __forceinline__ void gather(const GroupedParams& params, uint32_t shared, Ring ring, int thread) {
  constexpr TileShape kTile{kRows, kTokens};
  constexpr int kStageBytes = gemm::operand_bytes<F>(kTile), kWeightBytes = F::weight_bytes(kTile);
  const int steps = params.first.steps.size;
  const bool is_first_warp = ptx::uniform(thread) == 0;
  if (!params.sorted_long_ago) ptx::wait_for_previous_kernel();
  for_each_tile<F, kRows, kTokens>(params, [&](const GroupedTile& tile, auto is_last) {
    const auto for_each_step = [&](auto fill) {
      ptx::wait_for_previous_kernel();
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ring.advance()) {
        fill(shared + ring.slot * kStageBytes + kWeightBytes, step);
        if (step + 1 + params.release_lead == steps && is_last()) ptx::release_next_kernel();
      }
    };
    if constexpr (F::rounds_tokens({kRows, kTokens})) {
      const uint32_t start = row_of_x<kTokens>(params, tile.origin, 0) * params.x_stride;
      RoundedToken<typename F::template Scales<kRows, kTokens>> token{params.x + start};
      for_each_step([&](uint32_t slab, int step) { token.copy(params, ring, slab, step); });
    } else {
      const GatheredTokens<kTokens, F::step_slabs(kTile), kWarps> tokens(params, tile, thread);
      const auto scales = scales_of<F, kRows, kTokens, 32 * kWarps>(params, tile, thread);
      for_each_step([&](uint32_t slabs, int step) {
        ring.wait_until_empty("an empty stage for an expert's tokens");
        if (kTokens <= kBoxTokens || !params.in_boxes) {
          tokens.copy(params, slabs, step);
        } else if (is_first_warp && ptx::elect_one()) {
          load_boxes<kTokens, F::step_slabs(kTile)>(params, tile, slabs, step, ring.full());
        }
        scales.copy(params, ring, step);
        ptx::arrive_after_copies(ring.full());
      });
    }
  });
  ptx::wait_for_previous_kernel();
  ptx::release_next_kernel();
  ptx::wait_for_copies();
}

template <class F, int kRows, int kTokens>
__device__ __forceinline__ void load_scales(const GroupedParams& params, Ring ring) {
  if (!params.sorted_long_ago || !params.first.constant_weight) ptx::wait_for_previous_kernel();
  for_each_tile<F, kRows, kTokens>(params, [&](const GroupedTile& tile, auto) {
    const auto scales = scales_of<F, kRows, kTokens, 32>(params, tile, ptx::lane());
#pragma unroll 1
    for (int step = 0; step < params.first.steps.size; ++step, ring.advance()) {
      ring.wait_until_empty("an empty stage for an expert's scales");
      scales.copy(params, ring, step);
      ptx::arrive_after_copies(ring.full());
    }
  });
  ptx::wait_for_copies();
}

// For a warpgroup that has none of a tile's tokens. Its warps meet, so that none waits for a stage a lap too soon.
__device__ inline void pass_tile(const gemm::Run& run, Ring& ring, int warp) {
#pragma unroll 1
  for (int step = 0; step < run.steps; ++step, ring.advance()) {
    if (warp % 4 == 0) ring.wait_until_full("a full stage to pass"), __syncwarp(), run.release(ring);
  }
  ptx::named_sync(gemm::kFirstWarpgroup + warp / 4, ptx::kWarpgroupThreads);
}

template <class F, int kRows, int kTokens>
__device__ __forceinline__ void multiply(const GroupedParams& params, uint32_t shared, Ring ring, int warp) {
  using Sums = typename F::template Sums<kRows, kTokens>;
  constexpr TileShape kTile{kRows, kTokens};
  const int steps = params.first.steps.size;
  __builtin_assume(steps > 0);  // or ptxas would serialize the MMAs that are left in flight
  Store<Sums> store{shared + ring.slots * gemm::operand_bytes<F>(kTile)};
  float sums[Sums::kCount] = {};
  const gemm::Run run = {
      shared,
      ptx::Operand::at(shared + warp / 4 * Sums::kWarpgroupRows * kSlabRowBytes),
      ptx::Operand::at(shared + F::weight_bytes(kTile) + warp / 4 * Sums::kWarpgroupTokens * kSlabRowBytes),
      steps,
      params.staggers ? steps - 1 - warp / 4 : -1,
      threadIdx.x % ptx::kWarpgroupThreads == 0,
      0};

  ptx::wait_for_previous_kernel();
  if constexpr (kTokens == kUnsortedWidth) prepare_sum(params, Sums::kThreads);
  for_each_tile<F, kRows, kTokens>(params, [&](const GroupedTile& tile, auto) {
    if (Sums::kWarpgroupTokens > 0 && warp / 4 * Sums::kWarpgroupTokens >= tile.tokens())
      return pass_tile(run, ring, warp);
    // All that a format reads of the expert's product.
    gemm::Params product;
    product.n = params.first.n, product.fp16 = params.first.fp16, product.gated = params.first.gated;
    product.weight_scale = params.first.weight_scale;
    product.weight_scale.data += tile.expert * params.scale_stride;
    product.packing = params.first.packing;
    product.packing.extra =
        static_cast<const char*>(product.packing.extra) + int64_t{tile.expert} * params.extra_stride;
    F::template multiply<kRows, kTokens>(product, sums, run, tile.origin, ring, warp);
    store(params, sums, tile, warp);
  });
  finish<F::footprint(kTile).registers>(params, warp, Sums::kThreads / 32);
}

template <class F, int kRows, int kTokens>
__global__ void __maxnreg__(gemm::registers_at_launch(F::footprint({kRows, kTokens})))
    grouped_kernel(const __grid_constant__ GroupedParams params) {
  extern __shared__ __align__(1024) char memory[];
  constexpr gemm::Footprint kFootprint = F::footprint({kRows, kTokens});
  constexpr int kMultiplyWarps = kFootprint.multiply_warps, kGatherWarps = kFootprint.load_warps - 1;
  static_assert(kFootprint.threads() == 32 * (kMultiplyWarps + 1 + kGatherWarps));
  const uint32_t shared = ptx::shared_address(memory);
  const Ring ring{shared + params.first.barriers, params.first.config.stages};
  const int warp = ptx::warp();

  if (threadIdx.x < ring.slots) {
    ring.init_slot(threadIdx.x, 1 + 32 * kGatherWarps, kMultiplyWarps / 4);
    ptx::fence_barrier_init();
  }
  if (warp == kMultiplyWarps && ptx::elect_one()) {
    ptx::prefetch_map(params.first.weight_map);
    if (F::kHasHeaders) ptx::prefetch_map(params.first.header_map);
  }
  __syncthreads();

  if (warp >= kMultiplyWarps) {
    if constexpr (kFootprint.moves_registers()) ptx::shrink_registers<kFootprint.loader_registers()>();
    if (warp == kMultiplyWarps) {
      load_weights<F, kRows, kTokens>(params, shared, ring);
    } else if (F::rounds_tokens({kRows, kTokens}) && warp == kMultiplyWarps + kGatherWarps) {
      load_scales<F, kRows, kTokens>(params, ring);
    } else {
      gather<F, kRows, kTokens, kGatherWarps>(params, shared, ring, threadIdx.x - 32 * (kMultiplyWarps + 1));
    }
  } else {
    if constexpr (kFootprint.moves_registers()) ptx::grow_registers<kFootprint.registers>();
    multiply<F, kRows, kTokens>(params, shared, ring, warp);
  }
}

// Compiles a kernel, and describes it to the host.
template <class F, int kRows, int kTokens>
Kernel compile() {
  constexpr TileShape kTile{kRows, kTokens};
  return {kTile,
          F::footprint(kTile),
          F::step_slabs(kTile),
          Store<typename F::template Sums<kRows, kTokens>>::kQuantizes,
          F::takes,
          [](const GroupedParams& params, Grid grid, Queue queue) {
            launch<grouped_kernel<F, kRows, kTokens>>(grid, params, queue);
          }};
}

template <class Format, class F = Grouped<Format>>
std::vector<Kernel> compile_decoded() {
  return {compile<F, 64, kUnsortedWidth>(), compile<F, 64, 16>(),  compile<F, 128, 32>(), compile<F, 128, 64>(),
          compile<F, 128, 128>(),           compile<F, 128, 192>()};
}

}  // namespace fastbackend::experts
