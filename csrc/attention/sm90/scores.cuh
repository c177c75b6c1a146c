// From one step's raw scores to its softmax weights, in wgmma's accumulator layout.
//
// A thread holds two rows. Element i is in row (i / 2) % 2 and column 8 (i / 4) + 2 (lane % 4) + i % 2.
#pragma once

#include "attention/sm90/layout.cuh"
#include "common/softmax.cuh"

namespace fastbackend::attention {

__device__ inline float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(ptx::kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(ptx::kAllLanes, value, 2));
}

__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(ptx::kAllLanes, value, 1);
  return value + __shfl_xor_sync(ptx::kAllLanes, value, 2);
}

// The row of the tile that is this thread's first (half 0) or second.
__device__ inline int tile_row(int warp, int half) { return 16 * warp + 8 * half + ptx::lane() / 4; }

// The largest score of the thread's first (half 0) or second row.
template <int kCount>
__device__ inline float row_max(const float (&scores)[kCount], int half) {
  float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
  for (int i = 4 + 2 * half; i < kCount; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
  return quad_max(fmaxf(even, odd));
}

// Gives the weights as wgmma's A operand, and each row's sum over this thread's columns.
template <class Element, int kCount>
__device__ inline void exponentiate(const float (&scores)[kCount], const float (&to_log2)[2],
                                    const SoftmaxRow (&rows)[2], uint32_t (&weights)[kCount / 8][4], float (&sums)[2]) {
  const float bases[2] = {rows[0].finite_base(), rows[1].finite_base()};
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const float even = fast_exp2(fmaf(scores[2 * i], to_log2[i % 2], -bases[i % 2]));
    const float odd = fast_exp2(fmaf(scores[2 * i + 1], to_log2[i % 2], -bases[i % 2]));
    weights[i / 4][i % 4] = pack<Element>(even, odd);
    sums[i % 2] = i < 2 ? even + odd : sums[i % 2] + (even + odd);
  }
}

// The base-2 logarithms that a step's largest weight may have. When it leaves them, the row's base moves so that it has
// kTarget. bf16 has fp32's exponents, and starts low to leave room for sharp logits. fp16 has few, and would lose small
// weights that matter if a large one has a value of zero, as an attention sink does. So there the base also follows the
// logits down, while the fp32 sums have room.
template <class S>
struct WeightRange {
  static constexpr bool kFollowsDown = std::is_same_v<typename S::Element, Fp16>;
  // Values that were widened to bf16 are tiny, so their weights start higher.
  static constexpr int kHighest = kFollowsDown ? 15 : S::kE4m3 ? 92 : 80;
  static constexpr int kTarget = kFollowsDown ? 5 : S::kE4m3 ? 20 : -24, kLowest = -12;
  static constexpr int kLargestSum = 100;

  // Whether a thread's sum of at most 32 weights leaves any doubt. The margin is for rounding.
  __device__ static bool may_be_high(float sum) { return sum > __int_as_float((127 + kHighest - 1) << 23); }
  __device__ static bool may_be_low(float sum) { return sum < 64.0f / (1 << -kLowest); }
};

// FlashAttention-4's conditional rescaling: a row's base moves only when its weights would leave their range. Here even
// the maximum is conditional. The weights are tried on the old base, and their sums show if that went well. If not, the
// step is done again, so after one such the next few look at the maximum first. Either way a row decides for itself and
// by the same rule, so its bits do not depend on the others.
template <class S>
struct Softmax {
  using Element = typename S::Element;
  using Limits = WeightRange<S>;
  static constexpr int kWarySteps = 8;

  SoftmaxRow rows[2];
  int wary = 0;  // steps that will look first

  // A masked step's sums can be small for want of keys.
  __device__ void expect_mask() {
    if (Limits::kFollowsDown) wary = greater(wary, 1);
  }

  // `rescale(factors)` multiplies what the two rows have accumulated.
  template <bool kFirst, int kCount, class Rescale>
  __device__ void step(const float (&scores)[kCount], const float (&to_log2)[2], uint32_t (&weights)[kCount / 8][4],
                       Rescale rescale) {
    float sums[2];
    if (!kFirst && wary == 0) {
      exponentiate<Element>(scores, to_log2, rows, weights, sums);
      if (!any(in_doubt(sums[0], rows[0]) | in_doubt(sums[1], rows[1]))) return add(sums);
      wary = kWarySteps;
    }
    wary = greater(wary - 1, 0);
    move_bases({row_max(scores, 0) * to_log2[0], row_max(scores, 1) * to_log2[1]}, rescale);
    if (any(rows[0].base == -INFINITY || rows[1].base == -INFINITY)) wary = greater(wary, 1);
    exponentiate<Element>(scores, to_log2, rows, weights, sums);
    add(sums);
  }

 private:
  __device__ static bool any(bool vote) { return __any_sync(ptx::kAllLanes, vote); }
  __device__ void add(const float (&sums)[2]) { rows[0].sum += sums[0], rows[1].sum += sums[1]; }

  // If a row is low, so is each of its four threads, and one of them is enough to say so.
  __device__ static bool in_doubt(float sum, SoftmaxRow row) {
    const bool low = Limits::may_be_low(sum) & (row.base != INFINITY) & (ptx::lane() % 4 == 0);
    return Limits::may_be_high(sum) | (Limits::kFollowsDown & low);
  }

  template <class Rescale>
  __device__ void move_bases(const float (&largest)[2], Rescale rescale) {
    const auto leaves = [&](int half) {
      const float height = largest[half] - rows[half].base;
      return height > Limits::kHighest || (Limits::kFollowsDown && height < Limits::kLowest && height > -INFINITY);
    };
    if (!any(leaves(0) || leaves(1))) return;
    float factors[2];
    bool surprised = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      SoftmaxRow& row = rows[half];
      float base = largest[half] - Limits::kTarget;
      if constexpr (Limits::kFollowsDown) {
        const float floor = row.base + __log2f(quad_sum(row.sum)) - Limits::kLargestSum;
        if (base < row.base) base = fminf(row.base, fmaxf(base, floor));
      }
      const bool moves = leaves(half);
      surprised |= moves && row.base != -INFINITY;
      factors[half] = moves ? fast_exp2(row.base - base) : 1.0f;
      row = {moves ? base : row.base, row.sum * factors[half]};
    }
    if (any(surprised)) wary = kWarySteps;
    rescale(factors);
  }
};

}  // namespace fastbackend::attention
