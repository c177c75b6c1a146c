// Where a tile's rows go, on either chip.
#pragma once

#include "attention/params.h"
#include "common/e4m3.cuh"
#include "common/softmax.cuh"

namespace fastbackend::attention {

struct TileRow {
  int token;  // within the tile
  int head;
  bool exists;

  __device__ TileRow(const Params& params, const Item& item, int row) : token(params.packing.token_of(row)) {
    const int in_group = item.first_head + row - token * params.packing.heads;
    head = item.kv_head * params.packing.group + in_group;
    exists = token < item.tokens && in_group < params.packing.group;
  }

  // The row of scratch memory that holds this one's first piece. The next is `params.heads` rows on.
  __device__ int first_partial(const Params& params, const Item& item) const {
    const int slot = item.kind == Kind::kShared ? __ldcg(&params.list->members()[item.first_token + token].first_slot)
                                                : item.first_slot + token * item.pieces;
    return slot * params.heads + head;
  }
};

struct OutputRow {
  int token, head;
  bool exists;

  // A graph may be replayed after its plan was rewritten for more tokens.
  __device__ static OutputRow of(const Params& params, int token, int head, bool exists) {
    return {token, head, exists && token < params.tokens};
  }

  __device__ static OutputRow of(const Params& params, const Item& item, int row) {
    const TileRow place(params, item, row);
    return of(params, item.first_token + place.token, place.head, place.exists);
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
    if (params.out_scales.given) factor *= fast_reciprocal(__ldcg(params.out_scales.given));
    return factor * softmax.normalizer();
  }

  // Gives one block of the row's channels its own scale, and returns what to multiply them by in place of `factor`.
  __device__ float scale_block(const Params& params, int block, float largest, float factor, bool leads) const {
    const float scale = e4m3_scale_for(largest * factor);
    const int column = head * (params.head_size / kScaleBlock) + block;
    if (exists && leads) params.out_scales.blocks[column * params.out_scales.block_stride + token] = scale;
    return factor * fast_reciprocal(scale);
  }
};

}  // namespace fastbackend::attention
