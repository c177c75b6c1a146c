// The work that needs every tile of a product: rounding its output to e4m3, or adding up each token's experts.
#pragma once

#include "experts/sm90/round.cuh"
#include "ptx/barrier.cuh"

namespace fastbackend::experts {

// Where every CTA takes part.
__device__ inline Share even_share(int warp, int warps) {
  return {static_cast<int>(warp * gridDim.x + blockIdx.x), static_cast<int>(warps * gridDim.x)};
}

// Waits for the other CTAs' tiles, and returns this warp's share, of a count of 0 if it has none.
//
// A GPU that is shared may not run all CTAs at once. So one that has waited too long leaves, and the last to arrive
// then does everything. Whatever is done twice writes the same bits.
__device__ inline Share meet_other_ctas(uint32_t* arrivals, int warp, int warps) {
  constexpr int kBarrier = 8;
  constexpr uint32_t kLeft = 1 << 16, kPatience = 1 << 22;  // cycles
  bool leaves = false, alone = false;
  ptx::named_sync(kBarrier, 32 * warps);
  if (threadIdx.x == 0) {
    uint32_t seen = ptx::add_and_publish(arrivals, 1) + 1;
    const auto complete = [&] { return seen % kLeft == gridDim.x; };
    alone = complete() && seen >= kLeft;
    for (const uint32_t start = clock();
         !complete() && seen < kLeft && static_cast<uint32_t>(clock()) - start < kPatience;) {
      seen = ptx::load_acquire(arrivals);
    }
    if (!complete()) seen = ptx::add_and_publish(arrivals, kLeft);
    leaves = !complete();
  }
  if (!ptx::named_sync_any(kBarrier, 32 * warps, leaves || alone)) return even_share(warp, warps);
  return {warp, ptx::named_sync_any(kBarrier, 32 * warps, alone) ? warps : 0};
}

// In the order of the token's choices. A warp takes kVectors for each lane, from kSlots of them at once.
template <int kVectors, int kSlots>
__device__ inline void add_up(const GroupedParams& params, int warp, int warps) {
  const Sum& sum = params.sum;
  const int lane = ptx::lane(), length = params.first.n / 8, parts = ceil_div(length, 32 * kVectors);
  struct Choice {
    int place;
    float weight;
  };
  const auto own_choice = [&](int token) {
    if (token >= sum.tokens || lane >= sum.k) return Choice{-1};
    return Choice{__ldcg(sum.places + token * sum.k + lane),
                  sum.weights ? __ldcg(sum.weights + token * sum.k + lane) : 1};
  };

  // The first choices arrive while this waits.
  Choice next = own_choice(even_share(warp, warps).index / parts);
  const Share share = meet_other_ctas(params.arrivals, warp, warps);
  if (share.count == 0) return;
  if (share.count == warps) next = own_choice(share.index / parts);
#pragma unroll 1
  for (int item = share.index; item < sum.tokens * parts; item += share.count) {
    const int token = item / parts, first = (item - token * parts) * 32 * kVectors + lane;
    const Choice own = next;
    next = own_choice((item + share.count) / parts);
    Eight totals[kVectors] = {};
#pragma unroll 1
    for (int base = 0; base < sum.k; base += kSlots) {
      uint4 terms[kSlots][kVectors] = {};
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const int place = __shfl_sync(ptx::kAllLanes, own.place, base + slot);
        const uint4* from = static_cast<const uint4*>(params.first.out) + int64_t{place} * length + first;
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          if (place >= 0 && first + 32 * i < length) terms[slot][i] = __ldcg(from + 32 * i);
        }
      }
      const auto add_as = [&]<class Element>(Element) {
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
          const float weight = __shfl_sync(ptx::kAllLanes, own.place < 0 ? 0 : own.weight, base + slot);
#pragma unroll
          for (int i = 0; i < kVectors; ++i) {
            const Eight term = Eight::unpack<Element>(terms[slot][i]);
#pragma unroll
            for (int j = 0; j < 8; ++j) totals[i].at[j] = fmaf(weight, term.at[j], totals[i].at[j]);
          }
        }
      };
      params.first.fp16 ? add_as(Fp16{}) : add_as(Bf16{});
    }
    uint4* to = reinterpret_cast<uint4*>(static_cast<uint16_t*>(sum.out) + token * sum.stride) + first;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (first + 32 * i >= length) break;
      to[32 * i] = params.first.fp16 ? totals[i].template packed<Fp16>() : totals[i].template packed<Bf16>();
    }
  }
}

// For the warps that multiply, after their last tile.
template <int kRegisters>
__device__ inline void finish(const GroupedParams& params, int warp, int warps) {
  if (params.sum.out) return add_up<kRegisters >= 168 ? 4 : 1, kRegisters >= 168 ? 4 : 8>(params, warp, warps);
  if (!params.rounding.from) return;
  const Share share = meet_other_ctas(params.arrivals, warp, warps);
  if (share.count > 0) round_blocks(params.rounding, share);
}

}  // namespace fastbackend::experts
