// Hopper's tickets, and its loaders of K and V.
#pragma once

#include "attention/load.cuh"
#include "attention/scheduler.h"
#include "attention/sm90/layout.cuh"

namespace fastbackend::attention {

struct CountedTickets : TicketCounter {
  template <class S>
  __device__ CountedTickets(int count, Shared<S>) : TicketCounter{count, static_cast<int>(gridDim.x)} {}

  __device__ int first() const { return blockIdx.x; }

  __device__ int take(const Params& params) const {
    return next([&](uint32_t last) { return atomicInc(&params.list->next_ticket, last); });
  }
};

// Run by all threads. Q's zeros would not cancel a NaN in the channels of K that are never loaded. Those of V reach
// only channels of the output that are never stored.
template <class S>
__device__ inline void zero_key_tails(Shared<S> shared) {
  for (int slot = 0; slot < S::kStages; ++slot) {
    for (int at = 16 * threadIdx.x; at < S::kKeySlabBytes; at += 16 * S::kThreads)
      ptx::zero_shared_16_bytes(shared.k(slot) + S::kKeySlabBytes + at);
  }
  ptx::fence_async_proxy();
}

// Run by one warp for K and one for V, but that with e4m3 the first loads both. The lanes look up 32 pages at a time.
template <class S>
__device__ void load_cache(const Params& params, Shared<S> shared, bool keys) {
  const uint32_t first_stage = keys ? shared.k(0) : shared.loaded_v(0);
  Ring items = shared.item_ring(), ring = keys ? shared.k_ring() : shared.v_ring();
  const int box_keys = 1 << params.box_shift;
  prefetch_first_keys<S>(params, params.cache_map(keys));
  if constexpr (S::kE4m3) prefetch_first_keys<S>(params, params.v_map);
  __syncwarp();

  for (;; items.advance()) {
    items.wait_until_full("an item to load");
    const auto& item = shared.control.items[items.slot];
    const int steps = ptx::uniform(item.steps), request = item.request, kv_head = ptx::uniform(item.kv_head);
    if (steps == 0) return;
    const Range stored = item.stored(params.band);
    const auto policy = ptx::CachePolicy::for_data(ptx::uniform(item.read_once));
    int key = ptx::uniform(item.first_key);
    __syncwarp();
    items.release();

    uint32_t box = 0;
    int pages = 0;
    for (int step = 0; step < steps; ++step, ring.advance()) {
      if (box % 32 == 0) pages = page_of_box(params, request, stored, key + ptx::lane() * box_keys);
      if (keys && step == steps - 1 && ptx::elect_one()) shared.wants_item().arrive();
      ring.wait_until_empty(keys ? "an empty K stage" : "an empty V stage");
      load_step<S>(params, keys, first_stage, ring, pages, box_keys, box, key, kv_head, policy);
    }
  }
}

}  // namespace fastbackend::attention
