// What brings items, queries and pages into shared memory, on either chip.
#pragma once

#include <climits>

#include "attention/params.h"
#include "common/ring.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"

namespace fastbackend::attention {

// Reads past L1, where a look ahead of the previous kernel's end could have left something stale.
template <class T>
__device__ inline T fetch(const T* from) {
  T value;
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(int4); ++i)
    reinterpret_cast<int4*>(&value)[i] = __ldcg(reinterpret_cast<const int4*>(from) + i);
  return value;
}

// A few tokens, or those of several requests, are loaded one by one. More come as a whole tile, whose other rows are
// computed and dropped.
template <class S>
__device__ inline void load_queries(const Params& params, const Item& item, uint32_t to, ptx::Barrier full) {
  const bool shared = item.kind == Kind::kShared, singly = shared || item.tokens <= 8;
  const int boxes = singly ? item.tokens : 1;
  const int box_bytes = (singly ? 1 : params.packing.tokens) * params.packing.heads * kSlabRowBytes;
  full.arrive_expecting(S::kSlabs * boxes * box_bytes);
#pragma unroll 1
  for (int box = 0; box < boxes; ++box, to += box_bytes) {
    // Nothing looks ahead at the members, so they may come through L1, a sector at a time.
    const int token = shared ? params.list->members()[item.first_token + box].token : item.first_token + box;
#pragma unroll
    for (int slab = 0; slab < S::kSlabs; ++slab) {
      ptx::tma_load(to + slab * S::kQSlabBytes, singly ? params.q_token_map : params.q_tile_map,
                    {slab * kSlabColumns, item.first_head, item.kv_head, token}, full,
                    ptx::CachePolicy::for_data(item.kind == Kind::kWhole));
    }
  }
}

// Narrows a folded item to its segment number `piece`. Returns whether another follows.
template <class S>
__device__ inline bool take_segment(Item& item, int piece) {
  const int end = item.first_key + item.steps * S::kKeys, segment = item.first_key / kSegmentKeys + piece;
  const int segment_end = lesser(end, (segment + 1) * kSegmentKeys);
  item.first_key = greater(item.first_key, segment * kSegmentKeys);
  item.steps = (segment_end - item.first_key) / S::kKeys;
  item.piece = piece, item.pieces = piece + 1 + (segment_end < end);
  return segment_end < end;
}

// Run by one thread. Takes tickets, tells the other roles their items, and loads Q.
// `Tickets` gives one of `count` or more when the work has run out.
template <class S, class Tickets, class Memory>
__device__ void schedule(const Params& params, Memory shared) {
  Ring items = shared.item_ring(), queries = shared.q_ring();
  Header& header = shared.control.header;

  ptx::wait_for_previous_kernel();
  header = fetch(&params.list->header);
  // Most CTAs start on this one, and the two loads overlap.
  auto next = fetch(params.list->items<typename S::Item>() + blockIdx.x);
  if (!header.signature.matches(params.signature)) header.count = header.merged_tokens = 0;
  Tickets tickets(header.count, shared);
  int ticket = tickets.first();
  if (ticket != blockIdx.x && ticket < tickets.count) next = fetch(params.list->items<typename S::Item>() + ticket);
  if constexpr (S::kE4m3) {
    shared.control.k_scale = params.scales.k ? __ldcg(params.scales.k) : 1.0f;
    shared.control.v_scale = params.scales.v ? __ldcg(params.scales.v) : 1.0f;
  }
  for (int segment = 0; ticket < tickets.count;) {
    items.wait_until_empty("an empty item slot");
    auto& item = shared.control.items[items.slot] = next;
    // A graph may be replayed after its plan was rewritten for more requests.
    item.seq_len = item.request < params.requests ? lesser(item.seq_len, params.max_keys) : 0;
    segment = item.kind == Kind::kFolded && take_segment<S>(item, segment) ? segment + 1 : 0;
    items.full().arrive();
    items.advance();
    queries.wait_until_empty("an empty Q buffer");
    load_queries<S>(params, item, shared.q(), queries.full());

    // Asking any earlier would hold back an item that an idle CTA could start. Q's ring of one slot counts the items.
    shared.wants_item().wait(queries.lap, "the key loader's last step");
    queries.advance();
    if (segment == 0) ticket = tickets.take(params);
    if (ticket < tickets.count) next = fetch(params.list->items<typename S::Item>() + ticket);
  }
  ptx::release_next_kernel();
  items.wait_until_empty("an empty item slot");
  shared.control.items[items.slot].steps = 0;
  items.full().arrive();
}

// The page that holds the box of keys from `key`, or -1 if none of them is in `stored`.
__device__ inline int page_of_box(const Params& params, int request, Range stored, int key) {
  const bool needed = key < stored.end && key + (1 << params.box_shift) > stored.begin && key < params.max_keys;
  // A negative entry becomes a page outside the cache, which reads as zeros.
  return needed ? __ldcg(params.block_table + request * params.table_stride + (key >> params.page_shift)) & INT_MAX
                : -1;
}

__device__ inline int4 box_at(const Params& params, int slab, int key, int kv_head, int page) {
  return {slab * kSlabColumns, key & ((1 << params.page_shift) - 1), kv_head, page};
}

// While the previous kernel drains, guesses the first loads from a plan that may not be final and starts them
// towards L2. A wrong guess costs only bandwidth.
template <class S>
__device__ void prefetch_first_keys(const Params& params, const CUtensorMap& map) {
  constexpr int kPrefetchSteps = 2;
  const int count = __ldcg(&params.list->header.count);
  const auto item = fetch(params.list->items<typename S::Item>() + blockIdx.x);
  const bool plausible = static_cast<int>(blockIdx.x) < count && item.request >= 0 && item.request < params.requests &&
                         item.first_key >= 0 && item.first_key < kMaxKeys;
  const int offset = ptx::lane() << params.box_shift;
  if (!plausible || offset >= lesser(item.steps, kPrefetchSteps) * S::kKeys) return;
  const int key = item.first_key + offset;
  const int page = page_of_box(params, item.request, item.stored(params.band), key);
  if (page < 0) return;
#pragma unroll
  for (int slab = 0; slab < S::kStoredSlabs; ++slab)
    ptx::tma_prefetch_to_l2(map, box_at(params, slab, key, item.kv_head, page));
}

// One step of K or V into the ring's current slot, or with e4m3 of both: V's stages then follow K's. Lane i holds the
// page of every box whose number is i modulo 32. Moves `box` and `key` on to the next step.
template <class S>
__device__ inline void load_step(const Params& params, bool keys, uint32_t first_stage, const Ring& ring, int pages,
                                 int box_keys, uint32_t& box, int& key, int kv_head, ptx::CachePolicy policy) {
  // A box with no page is left out, because TMA is several times slower at filling in zeros than at copying.
  const uint32_t present = __ballot_sync(ptx::kAllLanes, pages >= 0) >> box % 32;
  const int keys_present = __popc(present & ((1 << (S::kKeys >> params.box_shift)) - 1)) << params.box_shift;
  const int key_bytes = S::kHasTail ? 2 * params.head_size : (1 + S::kE4m3) * S::kStoredSlabs * kSlabRowBytes;
  if (ptx::elect_one()) ring.full().arrive_expecting(keys_present * key_bytes);
#pragma unroll 1
  for (int row = 0; row < S::kKeys; row += box_keys, key += box_keys, ++box) {
    const int page = __shfl_sync(ptx::kAllLanes, pages, box % 32);
    const uint32_t to = first_stage + ring.slot * S::kStageBytes + row * kSlabRowBytes;
    if (page >= 0 && ptx::elect_one()) {
#pragma unroll
      for (int slab = 0; slab < S::kStoredSlabs; ++slab) {
        const int4 at = box_at(params, slab, key, kv_head, page);
        const uint32_t place = to + slab * S::kKeySlabBytes;
        ptx::tma_load(place, params.cache_map(keys, S::kHasTail && slab > 0), at, ring.full(), policy);
        if constexpr (S::kE4m3)
          ptx::tma_load(place + S::kStages * S::kStageBytes, params.v_map, at, ring.full(), policy);
      }
    }
  }
}

// Run by a warpgroup.
template <class S, class Memory>
__device__ inline void zero_values(const Memory& shared, int slot, Range rows) {
#pragma unroll 1
  for (int at = rows.begin * kSlabRowBytes + 16 * (threadIdx.x % ptx::kWarpgroupThreads); at < rows.end * kSlabRowBytes;
       at += 16 * ptx::kWarpgroupThreads) {
#pragma unroll
    for (int slab = 0; slab < S::kSlabs; ++slab)
      ptx::zero_shared_16_bytes(shared.v(slot) + slab * S::kKeySlabBytes + at);
  }
  ptx::fence_async_proxy();
}

}  // namespace fastbackend::attention
