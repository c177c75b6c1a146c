// What a warpgroup of the Hopper GEMM needs in order to multiply some steps of a tile.
#pragma once

#include "common/ring.cuh"
#include "ptx/wgmma.cuh"

namespace fastbackend::gemm {

struct Run {
  uint32_t first_stage;          // which starts with its weights
  ptx::Operand weights, tokens;  // this warpgroup's, in that stage
  int steps;
  int hand_over;  // the step, or -1
  bool releases;  // whether this lane tells a CTA that a stage is empty
  int released;   // and which

  // Once the MMAs that read the stage have completed.
  __device__ void release(const Ring& stage) const {
    if (releases) stage.empty().arrive_in(released);
  }
};

}  // namespace fastbackend::gemm
