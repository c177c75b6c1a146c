// How the pieces of a row become one, on either chip.
#pragma once

#include "attention/rows.cuh"
#include "ptx/barrier.cuh"
#include "ptx/grid.cuh"

namespace fastbackend::attention {

// Pieces are added one by one, in the order of their keys. Every rounding is spelled out, so that the bits are the same
// wherever that is done.
struct Blend {
  float kept, added;

  __device__ Blend(SoftmaxRow& total, float log2_sum) : kept(total.raise_base(log2_sum)) {
    added = fast_exp2(log2_sum - total.finite_base());
    total.sum += added;
  }

  __device__ float operator()(float sum, float part) const { return fmaf(added, part, __fmul_rn(kept, sum)); }
};

// Where the pieces of one row are.
struct Pieces {
  OutputRow place;
  int first, count;
};

template <class S>
constexpr int kMergedRowsInPass = ptx::kWarpgroupThreads / (S::kChannels / 4);

template <class S>
__device__ inline void store_merged(const Params& params, OutputRow place, int column, SoftmaxRow total, float4 sums) {
  float factor = place.conclude(params, total, column == 0);
  if (S::kChannels >= kScaleBlock && params.out_scales.blocks) {  // a warp holds one block
    const float largest = fmaxf(fmaxf(fabsf(sums.x), fabsf(sums.y)), fmaxf(fabsf(sums.z), fabsf(sums.w)));
    const float in_block = __uint_as_float(__reduce_max_sync(ptx::kAllLanes, __float_as_uint(largest)));
    factor = place.scale_block(params, column / kScaleBlock, in_block, factor, column % kScaleBlock == 0);
  }
  if (params.out_scales.quantizes()) {
    *reinterpret_cast<uint32_t*>(place.address<E4m3>(params) + column) = pack_e4m3(factor * sums);
  } else {
    using Element = typename S::Element;
    *reinterpret_cast<uint2*>(place.address<Element>(params) + column) = pack<Element>(factor * sums);
  }
}

// Run by a warpgroup, on the rows that `locate` gives the `Pieces` of. A thread takes four channels of kRowsAtOnce
// rows, and has the loads of kPiecesAtOnce pieces in flight for each, since the time here is all latency.
template <class S, int kRowsAtOnce, int kPiecesAtOnce, class Locate>
__device__ inline void merge_rows(const Params& params, Range rows, Locate locate) {
  constexpr int kThreadsInRow = S::kChannels / 4, kRowsInPass = kMergedRowsInPass<S>;
  const int thread = threadIdx.x % ptx::kWarpgroupThreads, column = 4 * (thread % kThreadsInRow);
  if (column >= params.head_size) return;

#pragma unroll 1
  for (int row = rows.begin + thread / kThreadsInRow; row < rows.end; row += kRowsAtOnce * kRowsInPass) {
    Pieces pieces[kRowsAtOnce];
    int most = 0;
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      pieces[r] = locate(lesser(row + r * kRowsInPass, rows.end - 1));
      if (row + r * kRowsInPass >= rows.end || !pieces[r].place.exists) pieces[r].count = 0;
      most = greater(most, pieces[r].count);
    }
    SoftmaxRow totals[kRowsAtOnce];
    float4 sums[kRowsAtOnce] = {};
#pragma unroll 1
    for (int piece = 0; piece < most; piece += kPiecesAtOnce) {
      float logs[kRowsAtOnce][kPiecesAtOnce];
      float4 parts[kRowsAtOnce][kPiecesAtOnce];
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) {
#pragma unroll
        for (int p = 0; p < kPiecesAtOnce; ++p) {
          const int index = pieces[r].first + (piece + p) * params.heads;
          const bool exists = piece + p < pieces[r].count;
          const auto* from = reinterpret_cast<const float4*>(params.partial_rows + index * params.head_size + column);
          logs[r][p] = exists ? __ldcg(params.partial_lse + index) : -INFINITY;
          parts[r][p] = exists ? __ldcg(from) : float4{};
        }
      }
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) {
#pragma unroll
        for (int p = 0; p < kPiecesAtOnce; ++p) {
          const Blend blend(totals[r], logs[r][p]);
          const float4 sum = sums[r], part = parts[r][p];
          sums[r] = {blend(sum.x, part.x), blend(sum.y, part.y), blend(sum.z, part.z), blend(sum.w, part.w)};
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      if (pieces[r].count > 0) store_merged<S>(params, pieces[r].place, column, totals[r], sums[r]);
    }
  }
}

// Run by a warpgroup that has stored these rows, its `part` of a piece. Merges them if every other piece has too.
template <class S, int kRowsAtOnce, int kPiecesAtOnce>
__device__ inline void merge_if_last(const Params& params, const Item& item, Range rows, int part, int barrier) {
  ptx::named_sync(barrier, ptx::kWarpgroupThreads);
  const uint32_t last = item.pieces - 1;
  const bool completes = threadIdx.x % ptx::kWarpgroupThreads == 0 &&
                         ptx::count_arrival(&params.list->arrivals[part][item.counter], last) == last;
  if (!ptx::named_sync_any(barrier, ptx::kWarpgroupThreads, completes)) return;
  const auto locate = [&](int row) {
    const TileRow place(params, item, row);
    const int slot = item.first_slot + place.token * item.pieces;
    return Pieces{OutputRow::of(params, item, row), slot * params.heads + place.head, item.pieces};
  };
  merge_rows<S, kRowsAtOnce, kPiecesAtOnce>(params, rows, locate);
  __syncwarp();
}

}  // namespace fastbackend::attention
