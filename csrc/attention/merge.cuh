// Where a tile's rows go, and how the pieces of a split tile become one, on either chip.
#pragma once

#include "attention/params.h"
#include "common/e4m3.cuh"
#include "common/softmax.cuh"
#include "ptx/barrier.cuh"
#include "ptx/grid.cuh"

namespace fastbackend::attention {

// Where a row of a tile belongs.
struct OutputRow {
  int token, head;
  bool exists;

  __device__ OutputRow(const Params& params, const Item& item, int row) {
    const int token_in_tile = params.packing.token_of(row);
    const int in_group = item.first_head + row - token_in_tile * params.packing.heads;
    token = item.first_token + token_in_tile;
    head = item.kv_head * params.packing.group + in_group;
    exists = token_in_tile < item.tokens && in_group < params.packing.group;
  }

  template <class Element>
  __device__ Element* address(const Params& params) const {
    return static_cast<Element*>(params.out) + token * params.out_token_stride + head * params.out_head_stride;
  }

  // Adds the sink, stores the log-sum-exp if `leads`, and returns what to multiply the row's values by.
  __device__ float conclude(const Params& params, SoftmaxRow softmax, bool leads) const {
    float factor = 1.0f;
    if (params.sinks && exists) {
      const float sink = params.sinks_dtype == Dtype::kFp32   ? static_cast<const float*>(params.sinks)[head]
                         : params.sinks_dtype == Dtype::kBf16 ? float(static_cast<const Bf16*>(params.sinks)[head])
                                                              : float(static_cast<const Fp16*>(params.sinks)[head]);
      factor = softmax.add_sink(kLog2E * sink);
    }
    if (params.lse && exists && leads)
      params.lse[int64_t{token} * params.heads + head] = softmax.log2_sum() * (1 / kLog2E);
    if (params.out_scale) factor *= fast_reciprocal(__ldcg(params.out_scale));
    return factor * softmax.normalizer();
  }
};

// Run by a warpgroup that has stored its `part` of a piece's rows. True if every other piece has too.
__device__ inline bool completes_tile(const Params& params, const Item& item, int part, int barrier) {
  ptx::named_sync(barrier, ptx::kWarpgroupThreads);
  const uint32_t last = item.pieces - 1;
  const bool completes = threadIdx.x % ptx::kWarpgroupThreads == 0 &&
                         ptx::count_arrival(&params.list->arrivals[part][item.first_partial], last) == last;
  return ptx::named_sync_any(barrier, ptx::kWarpgroupThreads, completes);
}

// Merges `rows` rows from `first_row`, always in the order of the pieces. A thread takes four channels of kRowsAtOnce
// rows, and has the loads of kPiecesAtOnce pieces in flight for each, since the time here is all latency.
template <class S, int kRowsAtOnce, int kPiecesAtOnce>
__device__ inline void merge_rows(const Params& params, const Item& item, int tile_rows, int first_row, int rows) {
  using Element = typename S::Element;
  constexpr int kThreadsInRow = S::kChannels / 4, kRowsInPass = ptx::kWarpgroupThreads / kThreadsInRow;
  const int thread = threadIdx.x % ptx::kWarpgroupThreads, column = 4 * (thread % kThreadsInRow);
  const int pieces = item.pieces, end = first_row + rows;
  if (column >= params.head_size) return;

#pragma unroll 1
  for (int row = first_row + thread / kThreadsInRow; row < end; row += kRowsAtOnce * kRowsInPass) {
    SoftmaxRow softmax[kRowsAtOnce];
    float4 sums[kRowsAtOnce] = {};
#pragma unroll 1
    for (int piece = 0; piece < pieces; piece += kPiecesAtOnce) {
      float logs[kRowsAtOnce][kPiecesAtOnce];
      float4 parts[kRowsAtOnce][kPiecesAtOnce];
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) {
#pragma unroll
        for (int p = 0; p < kPiecesAtOnce; ++p) {
          const int index = (item.first_partial + piece + p) * tile_rows + row + r * kRowsInPass;
          const bool exists = piece + p < pieces && row + r * kRowsInPass < end;
          const auto* from = reinterpret_cast<const float4*>(params.partial_rows + index * params.head_size + column);
          logs[r][p] = exists ? __ldcg(params.partial_lse + index) : -INFINITY;
          parts[r][p] = exists ? __ldcg(from) : float4{};
        }
      }
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) {
        float largest = -INFINITY;
#pragma unroll
        for (const float log : logs[r]) largest = fmaxf(largest, log);
        sums[r] = softmax[r].raise_base(largest) * sums[r];
#pragma unroll
        for (int p = 0; p < kPiecesAtOnce; ++p) {
          const float weight = fast_exp2(logs[r][p] - softmax[r].finite_base());
          softmax[r].sum += weight;
          sums[r] += weight * parts[r][p];
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      const int at = row + r * kRowsInPass;
      const OutputRow place(params, item, at);
      if (at >= end || !place.exists) continue;
      const float scale = place.conclude(params, softmax[r], column == 0);
      if (params.out_scale) {
        *reinterpret_cast<uint32_t*>(place.address<E4m3>(params) + column) = pack_e4m3(scale * sums[r]);
      } else {
        *reinterpret_cast<uint2*>(place.address<Element>(params) + column) = pack<Element>(scale * sums[r]);
      }
    }
  }
}

}  // namespace fastbackend::attention
