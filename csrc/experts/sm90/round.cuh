// Rounds activations to e4m3 beside a kernel's other work. Half a warp takes a block.
#pragma once

#include "experts/params.h"
#include "fused/quantize.cuh"

namespace fastbackend::experts {

// One of several warps that divide some work.
struct Share {
  int index, count;
};

__device__ inline void round_blocks(const Rounding& rounding, Share share) {
  constexpr int kInFlight = 4, kLanes = kScaleBlock / 8;
  const int lane = ptx::lane();
#pragma unroll 1
  for (int first = 2 * share.index; first < rounding.blocks; first += 2 * kInFlight * share.count) {
    const auto for_each_vector = [&](auto use) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int block = first + 2 * i * share.count + lane / kLanes, row = rounding.by_row_blocks.divide(block);
        const int column = (block - row * rounding.row_blocks) * kScaleBlock + 8 * (lane % kLanes);
        use(i, block, int64_t{row}, column, block < rounding.blocks && column < rounding.columns);
      }
    };
    uint4 vectors[kInFlight] = {};
    for_each_vector([&](int i, int, int64_t row, int column, bool exists) {
      const uint16_t* from = static_cast<const uint16_t*>(rounding.from) + row * rounding.stride + column;
      if (exists) vectors[i] = __ldcg(reinterpret_cast<const uint4*>(from));
    });
    for_each_vector([&](int i, int block, int64_t row, int column, bool exists) {
      const Eight values = rounding.fp16 ? Eight::unpack<Fp16>(vectors[i]) : Eight::unpack<Bf16>(vectors[i]);
      const float scale = e4m3_scale_for(fused::across_lanes<kLanes>(fused::largest_size(values), fused::Larger{}));
      E4m3* to = static_cast<E4m3*>(rounding.values) + row * rounding.columns + column;
      if (exists) *reinterpret_cast<uint2*>(to) = pack_e4m3(values, fast_reciprocal(scale));
      if (exists && lane % kLanes == 0) rounding.scales[block] = scale;
    });
  }
}

}  // namespace fastbackend::experts
