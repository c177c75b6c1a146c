// A ring of shared-memory slots that a producer fills and consumers empty, with two mbarriers a slot.
#pragma once

#include "ptx/barrier.cuh"
#include "ptx/grid.cuh"

namespace fastbackend {

// Each role keeps its own copy, which is its place in the ring.
struct Ring {
  uint32_t barriers;
  int slots;
  int slot = 0;
  uint32_t lap = 0;  // parity

  __host__ __device__ static constexpr int barrier_bytes(int slots) { return 2 * slots * ptx::Barrier::kBytes; }

  __device__ ptx::Barrier full() const { return {barriers + barrier_bytes(slot)}; }
  __device__ ptx::Barrier empty() const { return {barriers + barrier_bytes(slot) + ptx::Barrier::kBytes}; }

  // A slot is full after one arrival from each writer and their bytes, and empty after one from each reader.
  __device__ void init_slot(int index, int writers, int readers) const {
    const Ring place{barriers, slots, index};
    place.full().init(writers);
    place.empty().init(readers);
  }

  __device__ void init(int readers, int writers = 1) const {
    for (int index = 0; index < slots; ++index) init_slot(index, writers, readers);
  }

  __device__ void wait_until_full(const char* name) const { full().wait(lap, name); }

  // Passes at once on the first lap.
  __device__ void wait_until_empty(const char* name) const { empty().wait(lap ^ 1, name); }

  // One arrival for the calling warp, whose reads of the slot must have finished.
  __device__ void release() const {
    if (ptx::elect_one()) empty().arrive();
  }

  // The place that a new ring has after this many advances.
  __device__ Ring after(uint32_t count) const {
    return {barriers, slots, static_cast<int>(count % slots), count / slots % 2};
  }

  __device__ void advance() {
    if (++slot == slots) {
      slot = 0;
      lap ^= 1;
    }
  }
};

}  // namespace fastbackend
