// The merge that the whole chip shares, once every item is done. It serves shared keys, and tiles whose pieces hold
// more than one CTA could read quickly.
//
// CTAs wait here for each other, but nothing guarantees that they all run at once: the GPU may be shared. So one that
// has waited too long says so and leaves, and those that remain claim its rows. Who merges a row does not change its
// bits.
#pragma once

#include "attention/merge.cuh"
#include "attention/sm90/layout.cuh"

namespace fastbackend::attention {

enum class Share { kNone, kOwn, kClaimed };

// Run by one thread, after its CTA's last store.
__device__ inline Share meet(WorkList& list, int parity) {
  constexpr uint32_t kSomeLeft = 1 << 16;
  constexpr uint32_t kPatience = 1'000'000;  // cycles
  uint32_t* const arrivals = &list.meetings[parity].arrivals;
  uint32_t seen = ptx::add_and_publish(arrivals, 1) + 1;
  // Every CTA has read the parity by now.
  if (seen % kSomeLeft == gridDim.x) list.meetings[!parity] = {}, list.header.parity = !parity;
  for (const uint32_t start = clock(); seen % kSomeLeft < gridDim.x;) {
    if (static_cast<uint32_t>(clock()) - start > kPatience) {
      seen = atomicOr(arrivals, kSomeLeft) | kSomeLeft;
      if (seen % kSomeLeft < gridDim.x) return Share::kNone;
    }
    seen = ptx::load_acquire(arrivals);
  }
  return seen & kSomeLeft ? Share::kClaimed : Share::kOwn;
}

// Run by all math warps.
template <class S>
__device__ void merge_at_end(const Params& params, Shared<S> shared, int warp) {
  constexpr int kRowsInPass = kMergedRowsInPass<S>;
  const Header& header = shared.control.header;
  const int rows = header.merged_tokens * params.heads, ctas = gridDim.x;
  if (rows == 0) return;
  // Runs `ask` in one thread, and tells the others.
  const auto agree = [&](auto ask) {
    ptx::named_sync(kAllMathBarrier, 32 * S::kMathWarps);
    if (warp == 0 && ptx::lane() == 0) shared.control.answer = static_cast<int>(ask());
    ptx::named_sync(kAllMathBarrier, 32 * S::kMathWarps);
    return shared.control.answer;
  };
  const auto claim = [&] { return agree([&] { return atomicAdd(&params.list->meetings[header.parity].claims, 1); }); };
  const auto locate = [&](int row) {
    const int index = params.by_heads.divide(row), head = row - index * params.heads;
    const int4 bits = __ldcg(reinterpret_cast<const int4*>(params.list->merged() + header.first_merged + index));
    const auto& token = reinterpret_cast<const MergedToken&>(bits);
    return Pieces{OutputRow::of(params, token.token, head, true), token.first_slot * params.heads + head, token.pieces};
  };

  const int each = ceil_div(rows, ctas * S::kWarpgroups * kRowsInPass) * kRowsInPass;
  const auto share = static_cast<Share>(agree([&] { return meet(*params.list, header.parity); }));
  if (share == Share::kNone) return;
#pragma unroll 1
  for (int slice = share == Share::kOwn ? blockIdx.x : claim(); slice < ctas;) {
    const int begin = (warp / 4 * ctas + slice) * each;
    const Range mine = {begin, lesser(rows, begin + each)};
    each == kRowsInPass ? merge_rows<S, 1, 16>(params, mine, locate)
                        : merge_rows<S, S::kWarpgroups == 3 ? 3 : 4, 5>(params, mine, locate);
    __syncwarp();
    slice = share == Share::kOwn ? ctas : claim();
  }
}

}  // namespace fastbackend::attention
