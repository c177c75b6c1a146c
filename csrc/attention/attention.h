// Attention over a paged cache: a plan once a step, then one launch a layer.
#pragma once

#include "attention/work.h"
#include "common/tensor.h"

namespace fastbackend::attention {

struct Geometry {
  int requests, tokens;
  int heads, kv_heads, head_size;
  Mask mask;
  Chip chip = Chip::kHopper;
  bool batch_invariant = false;  // whole tiles of one width

  TileShape tile(Width width) const { return tile_shape(width, head_size, chip); }
};

// `work` holds one list for each tile width, so that a call can choose either. Both buffers may start as junk.
struct PlanMemory {
  void* work;
  int64_t work_bytes;
  float* scratch;
  int64_t scratch_floats;

  WorkList* list(Width width) const {
    return reinterpret_cast<WorkList*>(static_cast<char*>(work) + width * (work_bytes / 32 * 16));
  }

  // A partial result is a tile of normalized fp32 rows, and a log-sum-exp for each.
  int partials(const Geometry& geometry, Width width) const {
    return lesser<int64_t>(kMaxPartials, scratch_floats / (geometry.tile(width).rows * (geometry.head_size + 1)));
  }
};

// How large `work` must be, given the scratch.
int64_t work_bytes_needed(const Geometry& geometry, const PlanMemory& memory, int workers);

void plan(const Geometry& geometry, const int* query_start, const int* seq_lens, const PlanMemory& memory, Queue queue);

struct Problem {
  Dtype dtype;
  Geometry geometry;
  Tensor<3> q, out;
  Tensor<4> k_cache, v_cache;
  Tensor<2> block_table;
  float* lse;  // or null
  float scale;
  float softcap;      // or 0
  const void* sinks;  // or null
  Dtype sinks_dtype;
  int max_query_len;  // a hint, or 0
  PlanMemory memory;
  CacheScales scales;
  const float* out_scale;  // or null. With one, out is e4m3
};

void run(const Problem& problem, Queue queue);

}  // namespace fastbackend::attention
