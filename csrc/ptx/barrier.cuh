// mbarriers and named barriers.
#pragma once

#include <cstdint>
#include <cstdio>

namespace fastbackend::ptx {

struct Barrier {
  static constexpr int kBytes = 8;
  uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  // Arrives on the barrier at the same place in CTA `rank` of the cluster.
  __device__ void arrive_in(int rank) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(rank)
        : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  __device__ void arrive_expecting_in(int rank, int bytes) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.expect_tx.shared::cluster.b64 _, [remote], %2; }" ::"r"(address),
        "r"(rank), "r"(bytes)
        : "memory");
  }

  // Never blocks.
  __device__ bool has_completed(uint32_t parity) const {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address), "r"(parity)
                 : "memory");
    return done;
  }

  __device__ bool try_wait(uint32_t parity) const {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address), "r"(parity)
                 : "memory");
    return done;
  }

  __device__ void wait(uint32_t parity, [[maybe_unused]] const char* name) const {
#ifdef FASTBACKEND_BOUNDED_WAITS
    constexpr long long kPatience = 4'000'000'000;  // cycles
    const long long start = clock64();
    bool reported = false;
    while (!try_wait(parity)) {
      // Every stuck role reports before the first one traps.
      const long long waited = clock64() - start;
      if (waited > kPatience && !reported && threadIdx.x % 32 == 0) {
        printf("fastbackend: CTA %d warp %d is stuck waiting for %s\n", blockIdx.x, threadIdx.x / 32, name);
        reported = true;
      }
      if (waited > kPatience + kPatience / 4) __trap();
    }
#else
    while (!try_wait(parity)) {
    }
#endif
  }
};

// Makes initialised barriers visible to TMA and to the rest of the cluster.
__device__ inline void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Named barrier 0 belongs to __syncthreads.
__device__ inline void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline bool named_sync_any(int id, int threads, bool vote) {
  uint32_t any;
  asm volatile("{ .reg .pred p, q; setp.ne.b32 p, %3, 0; bar.red.or.pred q, %1, %2, p; selp.b32 %0, 1, 0, q; }"
               : "=r"(any)
               : "r"(id), "r"(threads), "r"(static_cast<uint32_t>(vote))
               : "memory");
  return any;
}

}  // namespace fastbackend::ptx
