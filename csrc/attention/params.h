// What the host hands to the attention kernel.
#pragma once

#include "attention/attention.h"
#include "common/launch.h"

namespace fastbackend::attention {

struct Params {
  CUtensorMap q_tile_map, q_token_map;  // channel, head in its group, KV head, token
  CUtensorMap k_map, v_map;             // channel, token in its page, KV head, page
  CUtensorMap k_tail_map, v_tail_map;   // the same, for a kernel that loads only what a head has of its second slab
  WorkList* list;
  const int* block_table;
  int64_t table_stride;
  Signature signature;
  int requests, tokens;
  int max_keys;    // that a row of the block table has pages for
  int page_shift;  // a key's page is key >> page_shift
  int box_shift;   // one TMA box holds 1 << box_shift keys
  Band band;
  Packing packing;
  int heads, head_size;
  Divisor by_heads;
  float to_log2;  // from a score, after any cap, to a power of two
  float to_tanh;  // from a raw score to the cap's argument, or 0 for no cap
  const void* sinks;
  Dtype sinks_dtype;
  void* out;
  int64_t out_token_stride, out_head_stride;
  OutputScales out_scales;
  float* lse;
  float* partial_rows;  // [slot, head, channel]
  float* partial_lse;   // [slot, head], base 2
  CacheScales scales;

  FB_ANYWHERE const CUtensorMap& cache_map(bool keys, bool tail = false) const {
    return tail ? (keys ? k_tail_map : v_tail_map) : keys ? k_map : v_map;
  }
};

// Wide tiles of 16-bit heads up to this size, under a band, have a kernel that leaves out the other channels.
constexpr int kMostTailedChannels = 96;

inline bool has_tail(Width width, int head_size) {
  return width == kWide && head_size > kSlabColumns && head_size <= kMostTailedChannels;
}

struct BandMask;
struct ListedMask;

template <class Element, class Stored, class Mask>
void launch_sm90(const Params& params, Width width, Queue queue);

// `tickets` is at least the number of items.
template <class Element>
void launch_sm100(const Params& params, int tickets, Queue queue);

}  // namespace fastbackend::attention
