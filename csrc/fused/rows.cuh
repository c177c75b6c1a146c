// How a thread block divides rows of activations: kThreads neighbours share one, and take vectors of eight in turn.
#pragma once

#include "common/math.h"
#include "common/tensor.h"
#include "ptx/grid.cuh"

namespace fastbackend::fused {

// Few enough to fit on an SM between the GEMM that is ending and the one that is starting.
constexpr int kBlockThreads = 256;

// Combines the values of kLanes neighbouring lanes, and gives each the result.
template <int kLanes, class Combine>
__device__ inline float across_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(ptx::kAllLanes, value, distance));
  }
  return value;
}

template <int kThreads>
struct Row {
  static constexpr int kInBlock = kBlockThreads / kThreads;

  int64_t index;
  int length;  // 0 past the last row, whose threads must still meet the others

  __device__ explicit Row(const Tensor<2>& matrix)
      : index(blockIdx.x * kInBlock + (kInBlock > 1 ? threadIdx.x / kThreads : 0)),
        length(kInBlock == 1 || index < matrix.size[0] ? matrix.size[1] : 0) {}

  static int blocks(const Tensor<2>& matrix) { return ceil_div<int64_t>(matrix.size[0], kInBlock); }

  // Where this thread's vector i starts.
  __device__ static int column(int i) { return 8 * static_cast<int>(i * kThreads + threadIdx.x % kThreads); }

  // Each type of `combine` has its own memory, and is for one use in a kernel.
  template <class Combine>
  __device__ static float reduce(float value, Combine combine) {
    constexpr int kWarps = kThreads / 32;
    value = across_lanes<lesser(kThreads, 32)>(value, combine);
    if constexpr (kWarps > 1) {
      __shared__ float warps[kInBlock][kWarps];
      float (&parts)[kWarps] = warps[kInBlock > 1 ? threadIdx.x / kThreads : 0];
      if (ptx::lane() == 0) parts[threadIdx.x / 32 % kWarps] = value;
      __syncthreads();
      value = parts[0];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) value = combine(value, parts[warp]);
    }
    return value;
  }
};

// With few rows, the next GEMM gains by loading weights early. With more, waiting kernels crowd onto a few SMs.
__device__ inline void wait_and_release(const Tensor<2>& rows) {
  const bool early = rows.size[0] <= 32;
  if (early) ptx::release_next_kernel();
  ptx::wait_for_previous_kernel();
  if (!early) ptx::release_next_kernel();
}

}  // namespace fastbackend::fused
