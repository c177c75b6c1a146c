// What the roles of the Blackwell attention kernel have in common: buffers, barriers and the stream of items.
#pragma once

#include "attention/params.h"
#include "attention/sm100/shape.h"
#include "common/ring.cuh"
#include "ptx/shared.cuh"
#include "ptx/tcgen05.cuh"

namespace fastbackend::attention::sm100 {

template <class ElementType, int kChannels>
struct Shape : Layout<kChannels> {
  using Element = ElementType;
};

// Named.
constexpr int kCorrectionBarrier = 1;

template <class S>
struct Shared {
  typename S::Memory& control;

  __device__ static ptx::Barrier at(const uint64_t& barrier) { return {ptx::shared_address(&barrier)}; }

  __device__ Ring item_ring() const { return {ptx::shared_address(control.item_barriers), S::kItemSlots}; }
  __device__ Ring q_ring() const { return {ptx::shared_address(control.q_barriers), 1}; }
  __device__ Ring k_ring() const { return {ptx::shared_address(control.k_barriers), S::kStages}; }
  __device__ Ring v_ring() const { return {ptx::shared_address(control.v_barriers), S::kStages}; }
  __device__ Ring staging_ring() const { return {ptx::shared_address(control.staging_barriers), 1}; }
  __device__ Ring note_ring(int half) const { return {ptx::shared_address(control.halves[half].notes), 1}; }
  __device__ ptx::Barrier wants_item() const { return at(control.wants_item); }
  __device__ ptx::Barrier answered() const { return at(control.answered); }
  __device__ ptx::Barrier drained() const { return at(control.drained); }
  __device__ ptx::Barrier scores_ready(int half) const { return at(control.halves[half].scores); }
  __device__ ptx::Barrier early_ready(int half) const { return at(control.halves[half].early); }
  __device__ ptx::Barrier late_ready(int half) const { return at(control.halves[half].late); }
  __device__ ptx::Barrier output_ready(int half) const { return at(control.halves[half].output); }

  __device__ uint32_t q() const { return ptx::shared_address(control.q); }
  __device__ uint32_t k(int slot) const { return ptx::shared_address(control.k) + slot * S::kStageBytes; }
  __device__ uint32_t v(int slot) const { return ptx::shared_address(control.v) + slot * S::kStageBytes; }

  // Eight channels of a finished row. They are permuted within it, so that rows do not meet in a bank.
  __device__ uint4& staged(int row, int vector) const {
    return reinterpret_cast<uint4*>(control.staging)[row * (S::kChannels / 8) + (vector ^ row % 8)];
  }
};

__device__ inline int used_rows(const Params& params, const Item& item) { return item.tokens * params.packing.heads; }

// Every role skips the second half of an item that has no rows there.
__device__ inline int halves_of(const Params& params, const Item& item) {
  return ptx::uniform(used_rows(params, item) > kHalfRows ? 2 : 1);
}

// Calls `work(item, steps)` for each item that `schedule` publishes. Run by a whole warp.
template <class S, class Work>
__device__ inline void for_each_item(Shared<S> shared, Work work) {
#pragma unroll 1
  for (Ring items = shared.item_ring();; items.advance()) {
    items.wait_until_full("an item");
    const Item& item = shared.control.items[items.slot];
    const int steps = ptx::uniform(item.steps);
    if (steps == 0) return;
    work(item, steps);
    __syncwarp();
    items.release();
  }
}

}  // namespace fastbackend::attention::sm100
