// out = x * weight^T + bias, or activation(x * gate^T) * (x * up^T).
#pragma once

#include "gemm/config.h"
#include "gemm/packing.h"

namespace fastbackend::gemm {

// The factors of an e4m3 operand. A stride of 0 gives all rows, or all blocks of K, the same.
struct Scale {
  const float* data;
  int row_shift;  // 1 << row_shift rows share a factor
  int row_stride, block_stride;

  FB_ANYWHERE const float* at(int row, int block) const {
    return data + ((row >> row_shift) * row_stride + block * block_stride);
  }
};

// With a gate, the weight holds the rows of gate, then those of up.
enum class Gate { kNone, kSilu, kGeluTanh };

// Receives a scale for each token and 128 columns of an e4m3 output. Its tiles must have kRows, and K in one CTA.
struct OutputBlocks {
  static constexpr int kRows = 2 * kScaleBlock;

  float* scales;
  int token_stride, block_stride;
};

struct Problem {
  Operands operands;
  Dtype dtype;               // of out and bias, and without scales of x and weight
  Tensor<2> x, weight, out;  // a packed weight has a row for each unit
  const void* bias;          // or null
  Gate gate;
  bool constant_weight;
  Scale x_scale, weight_scale;  // both null, or x and weight are e4m3 and given `in_pairs`
  const float* out_scale;       // or null. A gated product of e4m3 operands can be e4m3 itself, in aligned rows
  OutputBlocks out_blocks;      // or null, for the same with scales of its own
  Packing packing;

  bool gated() const { return gate != Gate::kNone; }
  bool quantizes() const { return out_scale || out_blocks.scales; }
};

// `config` is for Hopper. On Blackwell the shape decides.
void run(const Problem& problem, Config config, Queue queue);

}  // namespace fastbackend::gemm
