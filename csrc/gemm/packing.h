// How a packed weight lies in memory. fastbackend/ops/packed writes it.
//
// A unit is 8 rows, which is half of a warp's. It is one run of granules, each for 64 of K. A granule has every lane's
// 16 weights together, in the order of wgmma's fragments, so one load from shared memory serves four MMAs.
#pragma once

#include "gemm/operands.h"

namespace fastbackend::gemm {

constexpr int kUnitRows = 8;
constexpr int kNibbleBytes = kUnitRows * kSlabColumns / 2;

// Scales that span two granules lie between them, so that either granule and its scales are one run of bytes.
struct Granules {
  int bytes;
  int between;

  // `span` is how many weights along K share a scale. No bytes if no kernel has that.
  FB_ANYWHERE static constexpr Granules of(Operands::Kind kind, int span) {
    const int scale_bytes = kUnitRows * (kind == Operands::kFp4 ? 1 : kind == Operands::kInt4 ? 2 : 4);
    if (kind == Operands::kLossless && span == 0) return {3 * kNibbleBytes + 16, 0};
    const bool is_int4 = kind == Operands::kInt4 || kind == Operands::kInt4Zeros;
    if (is_int4 && span == 2 * kSlabColumns) return {kNibbleBytes, scale_bytes};
    const bool fine = kind == Operands::kFp4 ? span == 16 || span == 32 : is_int4 && span == 32;
    return {fine ? kNibbleBytes + kSlabColumns / span * scale_bytes : 0, 0};
  }

  // Of `count` granules from an even one, or of one odd one.
  FB_ANYWHERE constexpr int run_bytes(int count) const { return count * bytes + ceil_div(count, 2) * between; }
  int64_t unit_bytes(int k) const {
    return between ? int64_t{ceil_div(k, 2 * kSlabColumns)} * run_bytes(2) : int64_t{ceil_div(k, kSlabColumns)} * bytes;
  }
};

struct Packing {
  Granules granules;
  int span;
  // The escapes that their granules have no room for, or an fp32 factor for each row of a 4-bit weight.
  const void* extra;
  uint32_t extra_bytes;
};

}  // namespace fastbackend::gemm
