// A warp routes a token. Lane l has the experts l, l + 32 and so on.
#include "experts/route.h"

#include "common/element.cuh"
#include "common/launch.h"
#include "fused/quantize.cuh"

namespace fastbackend::experts {

constexpr int kRouteWarps = 4;

template <int kCount>
__device__ inline void load_row(float (&values)[kCount], const void* data, Dtype dtype, int64_t first, int length) {
  const auto load_as = [&]<class Element>(Element) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int index = lesser(32 * i + ptx::lane(), length - 1);
      values[i] = static_cast<float>(static_cast<const Element*>(data)[first + index]);
    }
  };
  dtype == Dtype::kFp32 ? load_as(float{}) : dtype == Dtype::kBf16 ? load_as(Bf16{}) : load_as(Fp16{});
}

// Keys are in the order of their values, with NaN as minus infinity. None is 0, which marks what cannot be chosen.
__device__ inline uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(fmaxf(value, -INFINITY) + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ inline float warp_sum(float value) {
  return fused::across_lanes<32>(value, [](float a, float b) { return a + b; });
}

template <int kCount>
__device__ inline void softmax(float (&scores)[kCount], const float (&logits)[kCount], int experts) {
  float largest = -INFINITY, sum = 0;
#pragma unroll
  for (const float logit : logits) largest = fmaxf(largest, logit);
  largest = fused::across_lanes<32>(largest, fused::Larger{});
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum += scores[i] = 32 * i + ptx::lane() < experts ? expf(logits[i] - largest) : 0;
  const float factor = fast_reciprocal(warp_sum(sum));
#pragma unroll
  for (float& score : scores) score *= factor;
}

// A bit for each group that stays. With a bias a group counts its two best experts, and otherwise its best.
__device__ inline uint32_t best_groups(const Routing& routing, const float* merits, int size) {
  const int lane = ptx::lane();
  float best = -INFINITY, second = -INFINITY;
  // Each lane starts elsewhere in its group, in another bank.
  for (int i = 0, at = lane % size; lane < routing.groups && i < size; ++i, at = at + 1 == size ? 0 : at + 1) {
    const float merit = fmaxf(merits[lane * size + at], -INFINITY);
    second = fmaxf(second, fminf(best, merit)), best = fmaxf(best, merit);
  }
  const uint32_t key = key_of(routing.bias && size > 1 ? best + second : best);
  int rank = 0;
  for (int other = 0; other < routing.groups; ++other) {
    const uint32_t theirs = __shfl_sync(ptx::kAllLanes, key, other);
    rank += theirs > key || (theirs == key && other < lane);
  }
  return __ballot_sync(ptx::kAllLanes, lane < routing.groups && rank < routing.top_groups);
}

struct RouteParams : Routing {
  Divisor by_group_size;
};

template <int kCount>
__global__ void __launch_bounds__(32 * kRouteWarps) route_kernel(const __grid_constant__ RouteParams params) {
  __shared__ float rows[kRouteWarps][2][32 * kCount];
  auto& [all_scores, all_merits] = rows[ptx::warp()];
  const int lane = ptx::lane(), experts = params.logits.size[1];
  const int64_t token = int64_t{blockIdx.x} * kRouteWarps + ptx::warp();

  ptx::release_next_kernel();
  ptx::wait_for_previous_kernel();
  if (token >= params.logits.size[0]) return;
  float logits[kCount], scores[kCount], bias[kCount] = {};
  load_row(logits, params.logits.data, params.dtype, token * params.logits.stride[0], experts);
  if (params.bias) load_row(bias, params.bias, params.bias_dtype, 0, experts);
  if (params.sigmoid) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = fast_reciprocal(1 + expf(-logits[i]));
  } else {
    softmax(scores, logits, experts);
  }

  // Without a bias the logits have the order of the scores, and cannot round to a tie.
  uint32_t keys[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float merit = params.bias ? scores[i] + bias[i] : logits[i];
    all_scores[32 * i + lane] = scores[i], all_merits[32 * i + lane] = merit;
    keys[i] = 32 * i + lane < experts ? key_of(merit) : 0;
  }
  __syncwarp();
  if (params.top_groups < params.groups) {
    const uint32_t kept = best_groups(params, all_merits, experts / params.groups);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!(kept >> params.by_group_size.divide(32 * i + lane) % kMaxGroups & 1)) keys[i] = 0;
    }
  }

  int id = 0;
  for (int slot = 0; slot < params.k; ++slot) {
    uint32_t best = 0;
    int index = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (keys[i] > best) best = keys[i], index = 32 * i + lane;
    }
    const bool has_best = best == __reduce_max_sync(ptx::kAllLanes, best);
    const int chosen = __reduce_min_sync(ptx::kAllLanes, has_best ? index : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kCount; ++i) keys[i] = 32 * i + lane == chosen ? 0 : keys[i];
    if (lane == slot) id = chosen;
  }
  float weight = lane < params.k ? all_scores[id] : 0;
  if (params.renormalize) weight *= fast_reciprocal(warp_sum(weight) + 1e-20f);
  if (lane < params.k)
    params.weights[token * params.k + lane] = weight * params.scale, params.ids[token * params.k + lane] = id;
}

void route(const Routing& routing, Queue queue) {
  const int experts = routing.logits.size[1];
  const RouteParams params = {routing, Divisor::of(experts / routing.groups)};
  const Grid grid = {ceil_div<int>(routing.logits.size[0], kRouteWarps), 32 * kRouteWarps};
  if (experts <= 128) return launch<route_kernel<4>>(grid, params, queue);
  if (experts <= 256) return launch<route_kernel<8>>(grid, params, queue);
  if (experts <= 512) return launch<route_kernel<16>>(grid, params, queue);
  launch<route_kernel<kMaxExperts / 32>>(grid, params, queue);
}

}  // namespace fastbackend::experts
