// The team that runs a stage of planning on the GPU.
#pragma once

#include "ptx/grid.cuh"

namespace fastbackend::attention {

// With kMeets its blocks are one cluster, and each phase ends at a barrier. Without, there can be only one phase.
template <bool kMeets>
class GpuTeam {
 public:
  // Neighbouring warps are in different blocks, so that a short phase still uses every SM.
  __device__ GpuTeam(int block, int blocks)
      : first_((threadIdx.x / 32 * blocks + block) * 32 + ptx::lane()), blocks_(blocks) {}

  __device__ int size() const { return blocks_ * blockDim.x; }

  template <class Body>
  __device__ void each(int count, Body body) const {
    for (int i = first_; i < count; i += size()) body(i);
    if (kMeets) blocks_ > 1 ? ptx::cluster_sync() : __syncthreads();
  }

  // Atomics on one word take turns, and thousands of requests may want the same. So lanes that agree go as one.

  __device__ void add(uint32_t& total, uint32_t value) const {
    const Lanes lanes(&total);
    if (lanes.agree) value = __reduce_add_sync(lanes.mask, value);
    if (lanes.acts()) atomicAdd(&total, value);
  }

  __device__ uint32_t take(uint32_t& total, uint32_t count) const {
    const Lanes lanes(&total);
    if (!lanes.agree || !same(lanes.mask, count)) return atomicAdd(&total, count);
    return lanes.from_first(lanes.acts() ? atomicAdd(&total, count * __popc(lanes.mask)) : 0) + count * lanes.rank();
  }

  __device__ void raise(uint32_t& most, uint32_t value) const {
    const Lanes lanes(&most);
    if (lanes.agree) value = __reduce_max_sync(lanes.mask, value);
    if (lanes.acts()) atomicMax(&most, value);
  }

  __device__ void lower(uint32_t& least, uint32_t value) const {
    const Lanes lanes(&least);
    if (lanes.agree) value = __reduce_min_sync(lanes.mask, value);
    if (lanes.acts()) atomicMin(&least, value);
  }

  __device__ void lower(uint64_t& least, uint64_t value) const {
    const Lanes lanes(&least);
    if (value < lanes.from_first(value) || lanes.acts()) atomicMin(wide(least), value);
  }

  __device__ uint64_t claim(uint64_t& word, uint64_t empty, uint64_t value) const {
    const Lanes lanes(&word);
    const uint64_t old = lanes.acts() ? atomicCAS(wide(word), empty, value) : 0;
    const uint64_t left = lanes.from_first(old == empty ? value : old);
    return lanes.acts() ? old : left;
  }

 private:
  __device__ static bool same(uint32_t mask, uint64_t value) {
    int all;
    __match_all_sync(mask, value, &all);
    return all;
  }

  // Those that have come to an atomic together.
  struct Lanes {
    uint32_t mask;
    bool agree;  // on the word

    __device__ explicit Lanes(void* word) : mask(__activemask()), agree(same(mask, reinterpret_cast<uint64_t>(word))) {}
    __device__ int rank() const { return __popc(mask & ((1u << ptx::lane()) - 1)); }
    __device__ bool acts() const { return !agree || rank() == 0; }

    template <class T>
    __device__ T from_first(T value) const {
      return __shfl_sync(mask, value, __ffs(mask) - 1);
    }
  };

  __device__ static unsigned long long* wide(uint64_t& word) { return reinterpret_cast<unsigned long long*>(&word); }

  const int first_, blocks_;
};

}  // namespace fastbackend::attention
