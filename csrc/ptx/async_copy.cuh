// A thread's own asynchronous copies to shared memory, for what is too scattered for TMA.
#pragma once

#include "ptx/barrier.cuh"

namespace fastbackend::ptx {

__device__ inline void copy_float(uint32_t to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// One arrival, once this thread's copies so far have landed.
__device__ inline void arrive_after_copies(Barrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace fastbackend::ptx
