// Rounds rows of activations to e4m3.
#pragma once

#include "common/e4m3.cuh"
#include "fused/fused.h"
#include "fused/rows.cuh"

namespace fastbackend::fused {

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

__device__ inline float largest_size(const Eight& values) {
  float largest = 0;
#pragma unroll
  for (const float value : values.at) largest = fmaxf(largest, fabsf(value));
  return largest;
}

// `for_each_vector(use)` calls `use(column, values)` for each of this thread's vectors, with zeros past the row's end,
// and equally often in every thread. It runs once or twice.
template <int kThreads, class ForEach>
__device__ inline void quantize_row(const Quantized& to, Row<kThreads> row, ForEach for_each_vector) {
  float* const scales = to.scales + row.index * to.scale_strides[0];
  float scale = 0;
  if (to.scaling == Scaling::kGiven) scale = *to.scales;
  if (to.scaling == Scaling::kRow) {
    float largest = 0;
    for_each_vector([&](int, const Eight& values) { largest = fmaxf(largest, largest_size(values)); });
    scale = e4m3_scale_for(row.reduce(largest, Larger{}));
    if (row.column(0) == 0 && row.length > 0) *scales = scale;
  }
  for_each_vector([&](int at, const Eight& values) {
    const bool exists = at < row.length;
    if (to.scaling == Scaling::kBlock) {
      scale = e4m3_scale_for(across_lanes<kScaleBlock / 8>(largest_size(values), Larger{}));
      if (exists && at % kScaleBlock == 0) scales[at / kScaleBlock * to.scale_strides[1]] = scale;
    }
    auto* start = static_cast<E4m3*>(to.values.data) + row.index * to.values.stride[0];
    if (exists) *reinterpret_cast<uint2*>(start + at) = pack_e4m3(values, fast_reciprocal(scale));
  });
}

}  // namespace fastbackend::fused
