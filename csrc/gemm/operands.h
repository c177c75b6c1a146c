// What a GEMM multiplies, as far as that decides which kernels can run it.
#pragma once

#include "common/math.h"
#include "common/tensor.h"

namespace fastbackend::gemm {

struct Operands {
  // ops/gemm_config.py has the same.
  enum Kind : int {
    kSixteenBits,
    kE4m3,             // with scales that do not change along K
    kE4m3Blocks,       // the weight's scales are for blocks of 128 by 128
    kE4m3TokenBlocks,  // only the scales of x change along K
    kLossless,         // this and the rest are packed, and multiply a 16-bit x
    kInt4,
    kInt4Zeros,
    kFp4,
  };

  Kind kind;
  int n, k;        // of the weight
  bool invariant;  // only kernels that all give the same bits may run

  bool in_blocks() const { return kind == kE4m3Blocks || kind == kE4m3TokenBlocks; }
  bool is_packed() const { return kind >= kLossless; }
  int64_t row_bytes() const { return int64_t{k} * (kind == kSixteenBits || is_packed() ? 2 : 1); }  // of x
  // A row of the weight over a row of x, with the commonest scales.
  double weight_share() const { return !is_packed() ? 1 : kind == kLossless ? 12.25 / 16 : 4.25 / 16; }
  // How many a row of x fills. In most formats each is a step.
  int slabs() const { return ceil_div<int64_t>(row_bytes(), kSlabRowBytes); }
};

}  // namespace fastbackend::gemm
