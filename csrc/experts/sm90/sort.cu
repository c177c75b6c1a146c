// Puts the pairs in the order of their experts, and describes their tiles. Only indices move.
//
// Every CTA counts all pairs, so none waits for another. The order within an expert may differ from run to run, which
// changes no bit of a token's sums.
#include "experts/sm90/round.cuh"

namespace fastbackend::experts {

constexpr int kMostThreads = 1024;

// Calls `use(pair, expert)`, with -1 for a pair that is skipped.
template <class Use>
__device__ inline void for_each_pair(const SortParams& params, Range pairs, Use use) {
  constexpr int kInFlight = 8;
#pragma unroll 1
  for (int first = pairs.begin + threadIdx.x; first < pairs.end; first += kInFlight * blockDim.x) {
    uint32_t ids[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int pair = first + i * blockDim.x;
      ids[i] = pair < pairs.end ? params.choices.ids[pair] : -1;
    }
    if (params.choices.expert_map) {
#pragma unroll
      for (uint32_t& id : ids) id = id < params.choices.id_count ? params.choices.expert_map[id] : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int pair = first + i * blockDim.x;
      if (pair < pairs.end) use(pair, ids[i] < params.choices.experts ? static_cast<int>(ids[i]) : -1);
    }
  }
}

__device__ inline void prefetch_row(const SortParams& params, int index) {
  const Prefetch& prefetch = params.prefetch;
  if (index >= prefetch.rows) return;
  const int pair = index / prefetch.expert_rows, id = params.choices.expert_of(pair);
  if (id < 0) return;
  const char* row = prefetch.weights + (index + (int64_t{id} - pair) * prefetch.expert_rows) * prefetch.row_stride;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(prefetch.bytes) : "memory");
}

// Over this lane and those before it.
__device__ inline int2 running_sums(int2 counts) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(ptx::kAllLanes, counts.x, distance),
              y = __shfl_up_sync(ptx::kAllLanes, counts.y, distance);
    if (ptx::lane() >= distance) counts.x += x, counts.y += y;
  }
  return counts;
}

__global__ void __launch_bounds__(kMostThreads) sort_kernel(const __grid_constant__ SortParams params) {
  // An expert's pairs before this CTA's slice, and then its next free place.
  __shared__ int earlier[kMaxExperts], later[kMaxExperts];
  __shared__ int2 warp_totals[32];
  const int lane = ptx::lane(), warp = ptx::warp(), warps = blockDim.x / 32, expert = threadIdx.x, cta = blockIdx.x;

  earlier[expert] = later[expert] = 0;
  __syncthreads();
  ptx::release_next_kernel();
  ptx::wait_for_previous_kernel();
  if (const int other = cta - params.sorters; other >= params.rounders) {
    return prefetch_row(params, (other - params.rounders) * blockDim.x + threadIdx.x);
  } else if (other >= 0) {
    return round_blocks(params.rounding, {other * warps + warp, params.rounders * warps});
  }

  const Range slice = {cta * params.slice, lesser((cta + 1) * params.slice, params.choices.pairs)};
  for_each_pair(params, {0, params.choices.pairs}, [&](int pair, int chosen) {
    if (chosen >= 0) atomicAdd((pair < slice.begin ? earlier : later) + chosen, 1);
  });
  __syncthreads();

  const int count = earlier[expert] + later[expert],
            tiles = params.by_tile_tokens.divide(count + params.tile_tokens - 1);
  const int2 through = running_sums({count, tiles});
  if (lane == 31) warp_totals[warp] = through;
  __syncthreads();
  const int2 theirs = lane < warps ? warp_totals[lane] : int2{};
  const int first_place = through.x - count + __reduce_add_sync(ptx::kAllLanes, lane < warp ? theirs.x : 0);
  const int first_tile = through.y - tiles + __reduce_add_sync(ptx::kAllLanes, lane < warp ? theirs.y : 0);
  const int all_tiles = __reduce_add_sync(ptx::kAllLanes, theirs.y);
  earlier[expert] += first_place;
  if (cta == 0) {
    gemm::GroupedTiles::describe(params.bands, {expert, first_tile, first_place, count}, params.tile_tokens);
    for (int entry = all_tiles + threadIdx.x; entry < params.entries; entry += blockDim.x) params.bands[entry] = {};
    if (threadIdx.x < 2) params.arrivals[threadIdx.x] = 0;
  }
  __syncthreads();

  for_each_pair(params, slice, [&](int pair, int chosen) {
    const int place = params.places[pair] = chosen < 0 ? -1 : atomicAdd(earlier + chosen, 1);
    if (chosen < 0) return;
    params.tokens[place] = params.by_k.divide(pair);
    if (params.factors) params.factors[place] = params.weights[pair];
  });
}

void sort(SortParams params, Queue queue) {
  constexpr int kSlice = 2048, kMostSorters = 32;
  // A thread for each expert.
  const int threads =
      clamp(32 * ceil_div(greater(params.choices.experts, params.choices.pairs / 2), 32), 128, kMostThreads);
  params.slice = greater(kSlice, ceil_div(params.choices.pairs, kMostSorters));
  params.sorters = ceil_div(params.choices.pairs, params.slice);
  params.rounders = lesser(ceil_div(params.rounding.blocks, threads / 16), 2 * sm_count(queue.device));
  launch<sort_kernel>({params.sorters + params.rounders + ceil_div(params.prefetch.rows, threads), threads}, params,
                      queue);
}

}  // namespace fastbackend::experts
