// How a packed weight lies in memory. fastbackend/ops/packed writes it.
//
// A unit is 8 rows, which is half of a warp's. It is one run of granules, each for 64 of K. A granule has every lane's
// 16 weights together, in the order of wgmma's fragments, so one load from shared memory serves four MMAs.
//
// After all units come the granules' headers, with their scales or escapes: every unit's first, then every unit's
// second. They lie apart so that granules are whole lines of 128 bytes. TMA reads any others at half the speed.
#pragma once

#include "gemm/operands.h"

namespace fastbackend::gemm {

constexpr int kUnitRows = 8;

struct Granules {
  int bytes;
  int header_bytes;
  int header_shift;  // 1 << header_shift granules share a header

  // `span` is how many weights along K share a scale. No bytes if no kernel has that.
  FB_ANYWHERE static constexpr Granules of(Operands::Kind kind, int span) {
    constexpr int kNibbleBytes = kUnitRows * kSlabColumns / 2;
    const int scale_bytes = kUnitRows * (kind == Operands::kFp4 ? 1 : kind == Operands::kInt4 ? 2 : 4);
    const bool is_int4 = kind == Operands::kInt4 || kind == Operands::kInt4Zeros;
    if (kind == Operands::kLossless && span == 0) return {3 * kNibbleBytes, 16, 0};
    if (is_int4 && span == 2 * kSlabColumns) return {kNibbleBytes, scale_bytes, 1};
    const bool fine = kind == Operands::kFp4 ? span == 16 || span == 32 : is_int4 && span == 32;
    return fine ? Granules{kNibbleBytes, kSlabColumns / span * scale_bytes, 0} : Granules{};
  }

  // Of a unit's first `count` granules.
  FB_ANYWHERE constexpr int headers(int count) const { return ((count - 1) >> header_shift) + 1; }
  FB_ANYWHERE constexpr int64_t unit_bytes(int count) const {
    return int64_t{count} * bytes + int64_t{headers(count)} * header_bytes;
  }
};

struct Packing {
  Granules granules;
  int span;
  // The escapes that their headers have no room for, or an fp32 factor for each row of a 4-bit weight.
  const void* extra;
  uint32_t extra_bytes;
};

}  // namespace fastbackend::gemm
