// 4-bit integers with a scale, and perhaps a zero point, for each span. A weight is rounded once, to 16 bits.
//
// A word's low half has the lower weight of four registers, and its high half the upper. Masked where they are, bits 0
// to 3 and bits 4 to 7 of a half are already numbers:
//
//   bf16   q * 2^-133 and 16 times that, since the subnormals and the first binade are evenly spaced. A scale near
//          2^127 brings them back, and the same fma subtracts 8 scales, which is exact. Any other zero point times the
//          scale would round, so it is subtracted first, and is stored as -z / 64.
//   fp16   1024 + q and 1024 + 16 q, under the exponent of 1024. The zero point is stored as -(1024 + z).
#pragma once

#include "gemm/formats/nibbles.cuh"

namespace fastbackend::gemm {

template <class Element, Operands::Kind kKind, int kSpan>
struct Int4Code : NibbleCode<Element, kKind, kSpan> {
  using Base = NibbleCode<Element, kKind, kSpan>;
  static constexpr bool kZeros = kKind == Operands::kInt4Zeros;

  __device__ __forceinline__ static uint4 decode(const typename Base::Granule& granule, int word) {
    const bool second = kSpan == 32 && word;
    const uint32_t stored = kZeros && second ? granule.header.y : granule.header.x;
    const uint32_t scale = ptx::spread_half(stored, !kZeros && second);
    const uint32_t zero = kZeros ? ptx::spread_half(stored, true) : twice(0xe408);

    const auto low_and_high = [&](uint32_t codes) -> uint2 {
      const auto fma = ptx::fma_pairs<Element>;
      const auto times = ptx::multiply_pairs<Element>;
      if constexpr (Base::kFp16) {
        constexpr uint32_t k1024 = twice(0x6400), kOne = twice(0x3c00), kSixteenth = twice(0x2c00),
                           k960 = twice(0x6380);
        return {times(fma(ptx::and_or(codes, twice(0xf), k1024), kOne, zero), scale),
                times(fma(ptx::and_or(codes, twice(0xf0), k1024), kSixteenth, fma(zero, kOne, k960)), scale)};
      } else if constexpr (kZeros) {
        constexpr uint32_t kTwoTo127 = twice(0x7f00), kTwoTo123 = twice(0x7d00);
        return {times(fma(codes & twice(0xf), kTwoTo127, zero), scale),
                times(fma(codes & twice(0xf0), kTwoTo123, zero), scale)};
      } else {
        constexpr uint32_t kMinusEight = twice(0x8008), kSixteenth = twice(0x3d80);
        const uint32_t offset = times(scale, kMinusEight);
        return {fma(codes & twice(0xf), scale, offset), fma(codes & twice(0xf0), times(scale, kSixteenth), offset)};
      }
    };
    const uint32_t codes = word ? granule.codes.y : granule.codes.x;
    const uint2 first = low_and_high(codes), next = low_and_high(codes >> 8);
    return {first.x, first.y, next.x, next.y};
  }
};

}  // namespace fastbackend::gemm
