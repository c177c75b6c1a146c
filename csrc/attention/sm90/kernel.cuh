// FlashAttention-4's algorithm on Hopper's instructions: persistent, warp-specialized, reading pages through TMA.
//
//   Role          Warps          Work
//   schedule      0              takes tickets, publishes their items, loads Q
//   load_cache    1 (K), 2 (V)   look up pages and load them into a ring each. With e4m3, warp 1 loads both into K's
//   widen_values  2 and 3        only with e4m3: convert V to Q's type, from K's ring into V's
//   Math::run     from 4         QK, softmax, PV and the output: one warpgroup for each 64 rows of the tile
//   merge_at_end  from 4         after the last item: this CTA's share of the rows that the plan merges at the end
//
//   Barrier        Signalled by                      Lets
//   item full      schedule                          the others read the item
//   item empty     warps 1 to 3, every math warp     schedule reuse the slot
//   wants item     the K loader, at its last step    schedule take the next ticket
//   Q, K, V full   the role that fills it            math read the buffer, and widen_values K's
//   Q, K, V empty  every warp that reads it          that role refill it
//   turn (named)   the math warpgroup before         this one issue its MMAs
//   meeting        each CTA, in global memory        merge_at_end read the pieces
//
// Only `schedule` waits for the previous kernel. Whatever else matters follows from an item that it publishes.
#pragma once

#include "attention/sm90/load_cache.cuh"
#include "attention/sm90/math.cuh"
#include "attention/sm90/merge_at_end.cuh"

namespace fastbackend::attention {

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kCtasPerSm) attention_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char memory[];
  const Shared<S> shared(memory);
  const int warp = ptx::warp();

  if (warp < 4 && ptx::elect_one()) {
    if (warp == 0)
      ptx::prefetch_map(params.q_token_map), shared.q_ring().init(S::kMathWarps), shared.wants_item().init(1);
    if (warp == 1) ptx::prefetch_map(params.k_map), shared.k_ring().init(S::kMathWarps + S::kWideningWarps);
    if (warp == 2)
      ptx::prefetch_map(params.v_map), shared.v_ring().init(S::kMathWarps, S::kE4m3 ? 32 * S::kWideningWarps : 1);
    if (warp == 3) ptx::prefetch_map(params.q_tile_map), shared.item_ring().init(2 + S::kE4m3 + S::kMathWarps);
    ptx::fence_barrier_init();
  }
  if constexpr (S::kHasTail) zero_key_tails(shared);
  __syncthreads();

  if (warp < 4) {
    ptx::shrink_registers<S::kLoadRegisters>();
    if (warp == 0) {
      if (ptx::elect_one()) schedule<S, CountedTickets>(params, shared);
    } else if (warp < 3 - S::kE4m3) {
      load_cache(params, shared, warp == 1);
    } else if constexpr (S::kE4m3) {
      widen_values(shared, warp - 2);
    }
  } else {
    ptx::grow_registers<S::kMathRegisters>();
    Math<S>(params, shared, warp - 4).run();
    merge_at_end(params, shared, warp - 4);
  }
}

template <class S>
void launch_shape(const Params& params, Queue queue) {
  launch<attention_kernel<S>>({sm_count(queue.device), S::kThreads, Shared<S>::kBytes}, params, queue);
}

template <class Element, class Stored, class Mask, int kChannels>
void launch_width(const Params& params, Width width, Queue queue) {
  width == kNarrow ? launch_shape<Shape<Element, Stored, Mask, kNarrow, kChannels>>(params, queue)
                   : launch_shape<Shape<Element, Stored, Mask, kWide, kChannels>>(params, queue);
}

template <class Element, class Stored, class Mask>
void launch_sm90(const Params& params, Width width, Queue queue) {
  const int channels = padded_head_size(params.head_size);
  // Narrow tiles only wait for memory, so shorter MMAs would not help them.
  if constexpr (std::is_same_v<Element, Stored> && std::is_same_v<Mask, BandMask>) {
    if (has_tail(width, params.head_size))
      return launch_shape<Shape<Element, Stored, Mask, kWide, kMostTailedChannels>>(params, queue);
  }
  if (channels == 64) return launch_width<Element, Stored, Mask, 64>(params, width, queue);
  if (channels == 128) return launch_width<Element, Stored, Mask, 128>(params, width, queue);
  launch_shape<Shape<Element, Stored, Mask, kWide, 256>>(params, queue);  // both widths have the same tile
}

}  // namespace fastbackend::attention
