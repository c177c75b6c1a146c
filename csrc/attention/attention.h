// Attention over a paged cache: a plan once a step, then one launch a layer.
#pragma once

#include "attention/plan/mask.h"
#include "attention/work.h"
#include "common/tensor.h"

namespace fastbackend::attention {

struct Geometry {
  int requests, tokens;
  int heads, kv_heads, head_size;
  Band band;
  Chip chip = Chip::kHopper;
  bool batch_invariant = false;  // one width, and pieces that are whole segments
  bool listed = false;           // the plan was given a `Mask`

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

  // A row is `head_size` values, and further on their log-sum-exp.
  int rows(const Geometry& geometry) const {
    return lesser<int64_t>(scratch_floats, 1 << 30) / (geometry.head_size + 1);
  }

  Signature signature(const Geometry& geometry) const {
    return Signature::of(geometry.heads, geometry.kv_heads, geometry.head_size, geometry.listed, rows(geometry));
  }
};

// A key's page is key >> page_shift. A request with a single page never leaves it, so that page may have any length.
inline int page_shift(const Tensor<2>& block_table, int64_t page_size) {
  return block_table.size[1] <= 1 ? 30 : std::countr_zero<uint64_t>(page_size);
}

// A batch as it lies on the GPU.
struct Lengths {
  const int* query_start;
  const int* seq_lens;
  Tensor<2> block_table;  // with no data, nothing is shared
  int page_shift;
  Mask mask;

  // Lengths are clamped, since nothing has checked them. Rows of q past the last request are one more, with no keys.
  FB_ANYWHERE Range rows_of(const Geometry& geometry, int request) const {
    const int begin = clamp(query_start[request], 0, geometry.tokens);
    return {begin,
            request == geometry.requests ? geometry.tokens : clamp(query_start[request + 1], begin, geometry.tokens)};
  }

  FB_ANYWHERE int keys_of(const Geometry& geometry, int request) const {
    return request == geometry.requests ? 0 : clamp(seq_lens[request], 0, kMaxKeys);
  }
};

// How large `work` must be, given the scratch.
int64_t work_bytes_needed(const Geometry& geometry, const PlanMemory& memory, int workers);

void plan(const Geometry& geometry, const Lengths& lengths, const PlanMemory& memory, Queue queue);

// For the CPU's reference: writes only the tokens' sights, at the start of `work`.
inline void list_sights(const Geometry& geometry, const Lengths& lengths, const PlanMemory& memory) {
  for (int request = 0; request < geometry.requests; ++request) {
    const Range rows = lengths.rows_of(geometry, request);
    const RequestMask mask(geometry.band, lengths.mask, request, rows, lengths.keys_of(geometry, request));
    for (int query = 0; query < rows.size(); ++query)
      static_cast<Sight*>(memory.work)[rows.begin + query] = mask.sight(query);
  }
}

// With either, out is e4m3.
struct OutputScales {
  const float* given;
  float* blocks;  // chosen and written: [kScaleBlock channels of a token's heads, token]
  int64_t block_stride;

  FB_ANYWHERE bool quantizes() const { return given || blocks; }
};

// Keys that lie in one run for each request, and not in pages, are found through a table all the same. Their tensors
// are [keys, 1, kv_heads, D], and the table gives the row of every 64th key, which is where any step may start.
constexpr int kRunShift = 6;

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
  OutputScales out_scales;
  bool in_runs;
};

void run(const Problem& problem, Queue queue);

}  // namespace fastbackend::attention
