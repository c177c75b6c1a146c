// A thread's place in its warp, cluster and stream: roles, cluster barriers and programmatic dependent launch (PDL).
#pragma once

#include <cstdint>

namespace fastbackend::ptx {

constexpr uint32_t kAllLanes = 0xffffffff;
constexpr int kWarpgroupThreads = 128;

__device__ inline int lane() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is the same across the warp, so it lives in a uniform register.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int warp() { return uniform(threadIdx.x / 32); }

// True in one lane of a converged warp, and always the same one.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ inline int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

__device__ inline int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// A barrier for every thread of the cluster. It orders no memory.
__device__ inline void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same, but it orders all memory.
__device__ inline void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Publishes only each CTA's shared memory to the others. A full fence would wait for global memory too.
__device__ inline void cluster_share_memory() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_meet();
}

__device__ inline float4 load_from_cta(uint32_t address, int rank) {
  float4 value;
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;"
      "  ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
      : "r"(address), "r"(rank)
      : "memory");
  return value;
}

// Until this returns the previous kernel may still be running: keep off whatever it may read or write.
__device__ inline void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The next kernel may start once one thread of every CTA has called this.
__device__ inline void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// L2 is coherent, so this is safe before the wait for the previous kernel.
__device__ inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Returns the old value. Publishes earlier writes and acquires those of others.
__device__ inline uint32_t add_and_publish(uint32_t* counter, uint32_t value) {
  uint32_t old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(value) : "memory");
  return old;
}

__device__ inline uint32_t load_acquire(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

// Counts 0, 1, ... last, 0, ... and returns the old value. Publishes earlier writes and acquires those of others.
__device__ inline uint32_t count_arrival(uint32_t* counter, uint32_t last) {
  uint32_t old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(last) : "memory");
  return old;
}

}  // namespace fastbackend::ptx
