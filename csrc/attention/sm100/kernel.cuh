// FlashAttention-4: scores, weights and output stay in TMEM, and CTAs stay resident through cluster launch control.
// This kernel has not yet run on hardware: docs/blackwell.md says how it is checked.
//
//   Role        Warps      Work
//   Softmax     0-3, 4-7   scores to weights, a warpgroup for each half of the tile
//   Correction  8-11       rescales the output when a row's base moves, zeroes stale V, normalizes, merges pieces
//   Multiply    12         issues QK and PV
//   store       13         writes finished rows to the output
//   load_cache  14         looks up pages and loads K and V
//   schedule    15         takes tickets, publishes their items, loads Q
//
//   Barrier         Signalled by                               Lets
//   item full       schedule                                   the others read the item
//   item empty      each of the other 15 warps                 schedule reuse the slot
//   wants item      load_cache, at its last step               schedule take the next ticket
//   answered        schedule, and the answer's bytes           schedule read the ticket
//   Q, K, V full    the loading role, and the bytes            Multiply read the buffer
//   Q, K, V empty   the completion of its last MMA             the loading role refill it
//   staging full    4 correction warps                         store read the rows
//   staging empty   store                                      Correction overwrite them
//   drained         the completion of the CTA's last MMA       Multiply leave
//  For each half:
//   scores ready    the completion of QK                       Softmax read them
//   note full       4 softmax warps                            Correction read a factor, or the item's totals
//   note empty      4 correction warps                         Softmax write the next
//   early ready     4 softmax and 4 correction warps           Multiply issue PV for the first 96 keys
//   late ready      4 softmax warps                            Multiply issue the rest
//   output ready    the completion of the item's last PV       Correction finish the rows
//
// Only `schedule` waits for the previous kernel. Whatever else matters follows from an item that it publishes.
#pragma once

#include "attention/sm100/feed.cuh"
#include "attention/sm100/output.cuh"
#include "attention/sm100/softmax.cuh"

namespace fastbackend::attention::sm100 {

enum Warp { kCorrectionWarp = 8, kMultiplyWarp = 12, kStoreWarp, kLoadWarp, kScheduleWarp, kWarps };

constexpr int kSoftmaxRegisters = 184, kCorrectionRegisters = 88, kOtherRegisters = 56;
static_assert(2 * kSoftmaxRegisters + kCorrectionRegisters + kOtherRegisters <= 512);

template <class S>
__device__ void init_barriers(Shared<S> shared) {
  shared.item_ring().init(kWarps - 1);
  for (const Ring ring : {shared.q_ring(), shared.k_ring(), shared.v_ring()}) ring.init(1);
  for (const ptx::Barrier barrier : {shared.wants_item(), shared.answered(), shared.drained()}) barrier.init(1);
  shared.staging_ring().init_slot(0, 4, 1);
  for (int half = 0; half < 2; ++half) {
    shared.scores_ready(half).init(1);
    shared.note_ring(half).init_slot(0, 4, 4);
    shared.early_ready(half).init(8);
    shared.late_ready(half).init(4);
    shared.output_ready(half).init(1);
  }
  ptx::fence_barrier_init();
}

__device__ inline void sync_block() {
  __syncwarp();
  ptx::fence_before_signal();
  __syncthreads();
  ptx::fence_after_wait();
}

template <class S>
__global__ void __launch_bounds__(32 * kWarps, 1) attention_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char memory[];
  const Shared<S> shared{*reinterpret_cast<typename S::Memory*>(memory)};
  const int warp = ptx::warp();

  if (warp == kMultiplyWarp) ptx::allocate_tmem<1>(ptx::shared_address(&shared.control.tmem));
  if (warp == kStoreWarp && ptx::elect_one()) init_barriers(shared);
  if (warp == kLoadWarp && ptx::elect_one()) ptx::prefetch_map(params.k_map), ptx::prefetch_map(params.v_map);
  sync_block();
  const uint32_t tmem = shared.control.tmem;

  if (warp < kCorrectionWarp) {
    ptx::grow_registers<kSoftmaxRegisters>();
    Softmax<S>(params, shared, tmem, warp).run();
  } else if (warp < kMultiplyWarp) {
    ptx::shrink_registers<kCorrectionRegisters>();
    Correction<S>(params, shared, tmem, warp).run();
  } else {
    ptx::shrink_registers<kOtherRegisters>();
    if (warp == kMultiplyWarp) Multiply<S>(shared, tmem).run(params);
    if (warp == kStoreWarp) store(params, shared);
    if (warp == kLoadWarp) load_cache(params, shared);
    if (warp == kScheduleWarp && ptx::elect_one()) schedule<S, CancelledTickets<S>>(params, shared);
  }

  sync_block();
  if (warp == kMultiplyWarp) ptx::free_tmem<1>(tmem);
}

template <class S>
void launch_shape(const Params& params, int tickets, Queue queue) {
  static_assert(sizeof(typename S::Memory) <= kMaxSharedBytes);
  launch<attention_kernel<S>>({tickets, 32 * kWarps, sizeof(typename S::Memory)}, params, queue);
}

}  // namespace fastbackend::attention::sm100

// One kernel serves both widths: a narrow tile is an item with one half.
template <class Element>
void fastbackend::attention::launch_sm100(const Params& params, int tickets, Queue queue) {
  params.head_size <= 64 ? sm100::launch_shape<sm100::Shape<Element, 64>>(params, tickets, queue)
                         : sm100::launch_shape<sm100::Shape<Element, 128>>(params, tickets, queue);
}
