// The consumer role: one warpgroup's 64 rows, through every step of every item.
#pragma once

#include "attention/load.cuh"
#include "attention/sm90/e4m3.cuh"
#include "attention/sm90/masks.cuh"
#include "attention/sm90/output.cuh"
#include "ptx/wgmma.cuh"

namespace fastbackend::attention {

// Step j issues S(j) = Q K(j) and O += P(j-1) V(j-1) together, then turns S(j) into P(j) while another warpgroup's MMAs
// run. That goes on across items, so the tensor cores have the next item's first scores to do as one ends.
template <class S>
class Math {
 public:
  __device__ Math(const Params& params, Shared<S> shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        items_(shared.item_ring()),
        queries_(shared.q_ring()),
        keys_(shared.k_ring()),
        values_(shared.v_ring()) {}

  __device__ void run() {
    if (!begin_item()) return;
    if (warp_ / 4 == S::kWarpgroups - 1) pass_turn();
    issue_scores();
    ptx::wgmma_wait<0>();
    take_scores();
    take_softmax<true>();

    for (bool more = true; more;) {
      bool accumulate = false;
#pragma unroll 1
      for (; key_ < end_key_; accumulate = true) {
        clean_values();
        step<false>(accumulate);
      }

      clean_values();
      const Ring finished = items_;
      const SoftmaxRow totals[2] = {softmax_.rows[0], softmax_.rows[1]};
      items_.advance();
      more = begin_item();
      if (more) {
        step<true>(accumulate);
      } else {
        issue_output(accumulate);
        complete_output();
      }
#pragma unroll
      for (int i = 0; S::kE4m3 && i < S::kUsedChannels / 2; ++i)
        output_[i] = output_[i] * kWidenedScale<S> * shared_.control.v_scale;
      finish(shared_.control.items[finished.slot], totals);
      __syncwarp();
      finished.release();
    }
  }

 private:
  using Mask = typename S::Mask;
  using Item = typename S::Item;
  using Stored = typename S::Stored;
  using Weights = uint32_t[S::kKeys / 16][4];

  __device__ const Item& item() const { return shared_.control.items[items_.slot]; }

  __device__ bool needs_mask(int key) const { return key < unmasked_.begin || key >= unmasked_.end; }

  __device__ bool begin_item() {
    items_.wait_until_full("an item to compute");
    const Item& next = item();
    const int steps = ptx::uniform(next.steps);
    if (steps == 0) return false;
    key_ = ptx::uniform(next.first_key);
    end_key_ = key_ + steps * S::kKeys;
    unmasked_ = {ptx::uniform(Mask::common_begin(params_, next)),
                 ptx::uniform(Mask::common_end(params_, next) - S::kKeys + 1)};
    // Rows past the item's hold junk. An infinite base is never raised, which keeps them off the softmax's slow path.
    const int used_rows = ptx::uniform(next.tokens) * params_.packing.heads;
    has_rows_ = 16 * warp_ < used_rows;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      softmax_.rows[half] = {tile_row(warp_, half) < used_rows ? -INFINITY : INFINITY};

    queries_.wait_until_full("Q");
    if constexpr (S::kE4m3) {
      if constexpr (S::kQInRegisters) {
        split_queries<S>(shared_.q(), warp_, used_rows, query_, row_scales_);
      } else {
        split_queries_in_place<S>(shared_.q(), warp_, used_rows, row_scales_);
      }
      const float factor = shared_.control.k_scale * (params_.to_tanh != 0.0f ? params_.to_tanh : params_.to_log2);
      row_scales_[0] *= factor, row_scales_[1] *= factor;
    } else if constexpr (S::kQInRegisters) {
      const int lane = ptx::lane();
      const uint32_t row = shared_.q() + (16 * warp_ + lane % 16) * kSlabRowBytes;
#pragma unroll
      for (int i = 0; i < S::kUsedChannels / 16; ++i) {
        ptx::load_matrices(query_[i], row + i / 4 * S::kQSlabBytes + 16 * ((2 * (i % 4) + lane / 16) ^ lane % 8));
      }
    }
    if constexpr (S::kQInRegisters) {
      // An arrival alone would not wait for these loads, and TMA may be ready to overwrite the buffer.
      ptx::fence_async_proxy();
      release_query();
    }
    return true;
  }

  __device__ void release_query() {
    __syncwarp();
    queries_.release();
    queries_.advance();
  }

  // The warpgroups issue their MMAs in turn, so that each one's softmax falls under the others' MMAs.
  __device__ void await_turn() {
    if constexpr (S::kWarpgroups > 1) ptx::named_sync(kTurnBarrier + warp_ / 4, 2 * ptx::kWarpgroupThreads);
  }

  __device__ void pass_turn() {
    if constexpr (S::kWarpgroups > 1)
      ptx::named_arrive(kTurnBarrier + (warp_ / 4 + 1) % S::kWarpgroups, 2 * ptx::kWarpgroupThreads);
  }

  template <bool kFirstOfItem>
  __device__ void step(bool accumulate) {
    await_turn();
    issue_scores();
    issue_output(accumulate);
    pass_turn();
    ptx::wgmma_wait<1>();
    take_scores();
    if constexpr (S::kOverlapsSoftmax) {
      Weights next = {};
      float late[2] = {1, 1};
      if (has_rows_)
        weigh<kFirstOfItem>(next, [&](const float (&factors)[2]) { late[0] = factors[0], late[1] = factors[1]; });
      ptx::pin(next);
      complete_output();
      if (!kFirstOfItem && __any_sync(ptx::kAllLanes, late[0] != 1 || late[1] != 1)) rescale(late);
      // The XOR is with zero. After a plain copy ptxas gives both sets the same registers, and serializes the MMAs.
#pragma unroll
      for (int i = 0; i < S::kKeys / 4; ++i) weights_[i / 4][i % 4] = next[i / 4][i % 4] ^ params_.requests >> 31;
      ptx::pin(weights_);
      ptx::pin(output_);
    } else {
      complete_output();
      take_softmax<kFirstOfItem>();
    }
  }

  __device__ void issue_scores() {
    keys_.wait_until_full("K");
    const auto k = ptx::Operand::at(shared_.k(keys_.slot));
    // The shuffle keeps the compiler from holding all of Q's descriptors in registers across steps.
    const auto q = S::kQInRegisters ? k : ptx::Operand::at(ptx::uniform(shared_.q() + warp_ / 4 * 64 * kSlabRowBytes));
    ptx::wgmma_begin();
#pragma unroll
    for (int i = 0; i < S::kUsedChannels / 16; ++i) {
      // Each of Q's two e4m3 terms meets all of K.
      const int part = S::kE4m3 ? i % (S::kChannels / 32) : i;
      const ptx::Operand k_part = k + (part / 4 * S::kKeySlabBytes + part % 4 * 32);
      if constexpr (S::kQInRegisters) {
        ptx::wgmma<Stored>(scores_, query_[i], k_part, i > 0);
      } else {
        const int place = S::kE4m3 ? place_of_term(part, i > part) : i;
        ptx::wgmma<Stored>(scores_, q + (place / 4 * S::kQSlabBytes + place % 4 * 32), k_part, i > 0);
      }
    }
    ptx::wgmma_commit();
  }

  __device__ void issue_output(bool accumulate) {
    values_.wait_until_full("V");
    const auto v = ptx::Operand::at(shared_.v(values_.slot), S::kKeySlabBytes);
    ptx::wgmma_begin();
#pragma unroll
    for (int i = 0; i < S::kKeys / 16; ++i) {
      ptx::wgmma<typename S::Element, 1>(output_, weights_[i], v + i * 16 * kSlabRowBytes, accumulate || i > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ void complete_output() {
    ptx::wgmma_wait<0>();
    ptx::pin(output_);
    values_.release();
    values_.advance();
  }

  __device__ void take_scores() {
    ptx::pin(scores_);
    keys_.release();
    keys_.advance();
    if (!S::kQInRegisters && key_ + S::kKeys == end_key_) release_query();
    if (params_.to_tanh != 0.0f) {
#pragma unroll
      for (int i = 0; i < S::kKeys / 2; ++i) {
        scores_[i] = fast_tanh(scores_[i] * (S::kE4m3 ? row_scales_[i / 2 % 2] : params_.to_tanh));
      }
    }
    if (needs_mask(key_)) {
      Mask::apply(scores_, params_, shared_.control.header, item(), key_, warp_);
      softmax_.expect_mask();
    }
    key_ += S::kKeys;
  }

  template <bool kFirstOfItem, class Rescale>
  __device__ void weigh(Weights& weights, Rescale rescale) {
    const bool by_row = S::kE4m3 && params_.to_tanh == 0.0f;
    const float to_log2[2] = {by_row ? row_scales_[0] : params_.to_log2, by_row ? row_scales_[1] : params_.to_log2};
    softmax_.template step<kFirstOfItem>(scores_, to_log2, weights, rescale);
  }

  __device__ void rescale(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < S::kUsedChannels / 2; ++i) output_[i] *= factors[i / 2 % 2];
  }

  // In an item's first step the output is still that of the item before.
  template <bool kFirstOfItem>
  __device__ void take_softmax() {
    weigh<kFirstOfItem>(weights_, [&](const float (&factors)[2]) {
      if (!kFirstOfItem) rescale(factors);
    });
    ptx::pin(weights_);
    if constexpr (!kFirstOfItem) ptx::pin(output_);
  }

  // Past the request's end and behind its window a stage holds stale bytes, and a zero weight does not cancel a NaN.
  // So those rows of the V that is multiplied next are zeroed. Every warpgroup does it, which spares them a barrier.
  __device__ void clean_values() {
    const int first = key_ - S::kKeys;
    if (!needs_mask(first)) return;
    const Range stored = item().stored(params_.band);
    const int begin = ptx::uniform(stored.begin) - first, end = ptx::uniform(stored.end) - first;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const Range rows = side ? Range{greater(end, 0), S::kKeys} : Range{0, lesser(begin, S::kKeys)};
      if (rows.size() <= 0) continue;
      values_.wait_until_full("V");
      zero_values<S>(shared_, values_.slot, rows);
      ptx::named_sync(kWarpgroupBarrier + warp_ / 4, ptx::kWarpgroupThreads);
    }
  }

  __device__ __forceinline__ void finish(const Item& item, const SoftmaxRow (&totals)[2]) {
    if constexpr (S::kUsedChannels == S::kChannels) {
      finish_item<S>(params_, shared_, item, output_, totals, warp_);
    } else {
      float padded[S::kChannels / 2] = {};
#pragma unroll
      for (int i = 0; i < S::kUsedChannels / 2; ++i) padded[i] = output_[i];
      finish_item<S>(params_, shared_, item, padded, totals, warp_);
    }
  }

  const Params& params_;
  const Shared<S> shared_;
  const int warp_;
  Ring items_, queries_, keys_, values_;

  int key_;  // the first of the next step
  int end_key_;
  bool has_rows_;   // whether any of this warp's are the item's
  Range unmasked_;  // steps that start here hide no key
  Softmax<S> softmax_;
  uint32_t query_[S::kQInRegisters ? S::kUsedChannels / 16 : 1][4];
  float row_scales_[2];  // with e4m3, each row's own `to_tanh`, or with no cap its `to_log2`
  float scores_[S::kKeys / 2];
  Weights weights_;
  float output_[S::kUsedChannels / 2];
};

}  // namespace fastbackend::attention
