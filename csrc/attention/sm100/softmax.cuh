// The softmax role: turns one half's scores into weights. A thread has a whole row, so it needs nothing from others.
#pragma once

#include "attention/sm100/exp2.h"
#include "attention/sm100/shared.cuh"
#include "common/softmax.cuh"

namespace fastbackend::attention::sm100 {

template <class S>
class Softmax {
 public:
  __device__ Softmax(const Params& params, Shared<S> shared, uint32_t tmem, int warp)
      : params_(params),
        shared_(shared),
        half_(warp / 4),
        tmem_(tmem + ptx::tmem_lane(warp % 4 * 32)),
        notes_(shared.note_ring(half_)) {}

  __device__ void run() {
    uint32_t parity = 0;
    for_each_item(shared_, [&](const Item& item, int steps) {
      if (half_ >= halves_of(params_, item)) return;
      const Band band = params_.band;
      const int position = item.position + params_.packing.token_of(half_ * kHalfRows + row());
      const Range seen = {Item::seen_begin(position, band), item.seen_end(position, band)};
      SoftmaxRow total;
#pragma unroll 1
      for (int key = ptx::uniform(item.first_key), end = key + steps * S::kKeys; key < end; key += S::kKeys) {
        ptx::wait_for_tmem(shared_.scores_ready(half_), parity, "scores");
        parity ^= 1;
        step(total, {seen.begin - key, seen.end - key});
      }
      send_note(total.base, total.sum);
    });
  }

 private:
  // FlashAttention-4's conditional rescaling: the base follows the maximum only when a weight would pass 2^8.
  static constexpr float kHeadroom = 8.0f;
  static constexpr int kPairsInChunk = 16;

  // Three pairs in 16. The last chunk has none, since PV is waiting for it.
  __device__ static constexpr bool by_polynomial(int key) { return key < S::kEarlyKeys && key % 8 == 6; }

  __device__ static int row() { return threadIdx.x % kHalfRows; }

  __device__ void send_note(float first, float second) {
    notes_.wait_until_empty("the last note to be read");
    shared_.control.notes[half_][0][row()] = first;
    shared_.control.notes[half_][1][row()] = second;
    if (ptx::elect_to_signal()) notes_.full().arrive();
    notes_.advance();
  }

  // `seen` counts from the step's first key.
  __device__ void step(SoftmaxRow& total, Range seen) {
    float scores[S::kKeys];
#pragma unroll
    for (int key = 0; key < S::kKeys; key += 16) ptx::load_row(scores + key, tmem_ + S::scores(half_) + key);
    ptx::wait_for_loads(scores);

    if (params_.to_tanh != 0.0f) {
#pragma unroll
      for (float& score : scores) score = precise_tanh(score * params_.to_tanh);
    }
    if (__any_sync(ptx::kAllLanes, seen.end < S::kKeys)) {
#pragma unroll
      for (int key = 0; key < S::kKeys; ++key) scores[key] = key < seen.end ? scores[key] : -INFINITY;
    }
    if (__any_sync(ptx::kAllLanes, seen.begin > 0)) {
#pragma unroll
      for (int key = 0; key < S::kKeys; ++key) scores[key] = key >= seen.begin ? scores[key] : -INFINITY;
    }

    float most[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int key = 4; key < S::kKeys; ++key) most[key % 4] = fmaxf(most[key % 4], scores[key]);
    const float largest = fmaxf(fmaxf(most[0], most[1]), fmaxf(most[2], most[3])) * params_.to_log2;
    send_note(total.raise_base(largest > total.base + kHeadroom ? largest : total.base), 0.0f);
    total.sum += exponentiate(scores, total.finite_base());
  }

  // Writes the weights over the scores, and returns their sum.
  __device__ float exponentiate(const float (&scores)[S::kKeys], float base) {
    float2 sums[2] = {};
#pragma unroll
    for (int first = 0; first < S::kKeys; first += 2 * kPairsInChunk) {
      uint32_t weights[kPairsInChunk];
#pragma unroll
      for (int i = 0; i < kPairsInChunk; ++i) {
        const int key = first + 2 * i;
        const float2 x = pair_fma({scores[key], scores[key + 1]}, both(params_.to_log2), both(-base));
        const float2 pair = by_polynomial(key) ? polynomial_exp2(x) : float2{fast_exp2(x.x), fast_exp2(x.y)};
        weights[i] = pack<typename S::Element>(pair.x, pair.y);
        sums[i % 2] = pair_add(sums[i % 2], pair);
      }
      ptx::store_row(tmem_ + S::weights(half_) + first / 2, weights);
      const int done = first + 2 * kPairsInChunk;
      if (done == S::kEarlyKeys || done == S::kKeys) {
        ptx::wait_for_stores();
        if (ptx::elect_to_signal())
          (done == S::kKeys ? shared_.late_ready(half_) : shared_.early_ready(half_)).arrive();
      }
    }
    return (sums[0].x + sums[0].y) + (sums[1].x + sums[1].y);
  }

  const Params& params_;
  const Shared<S> shared_;
  const int half_;
  const uint32_t tmem_;  // at this warp's lanes
  Ring notes_;
};

}  // namespace fastbackend::attention::sm100
