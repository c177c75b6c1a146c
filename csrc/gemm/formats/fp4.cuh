// e2m1 values with a scale for each 16 (NVFP4) or 32 (MXFP4). A value times its scale is exact in 16 bits.
//
// With its sign on top and its other three bits across the end of the exponent, a value is a 16-bit float that is
// 2^-126 (bf16) or 2^-14 (fp16) times too small. The packer scatters a word's bits so that few instructions put them
// there.
//
// A scale is a byte with 5 bits of exponent and 3 of mantissa, which are the top of a large 16-bit float. MXFP4 for
// bf16 has 8 bits of exponent instead.
#pragma once

#include "gemm/formats/nibbles.cuh"

namespace fastbackend::gemm {

template <class Element, int kSpan>
struct Fp4Code : NibbleCode<Element, Operands::kFp4, kSpan> {
  using Base = NibbleCode<Element, Operands::kFp4, kSpan>;

  // One of a granule's, in both halves.
  __device__ __forceinline__ static uint32_t scale(uint32_t bytes, int index) {
    const uint32_t pair = __byte_perm(bytes, 0, index < 2 ? 0x4140 : 0x4342);
    return ptx::spread_half(Base::kFp16 || kSpan == 32 ? pair * 128 : pair * 16 + twice(223 << 7), index % 2);
  }

  __device__ __forceinline__ static uint4 values(uint32_t codes) {
    const auto turned = [&](int right) { return __funnelshift_r(codes, codes, right); };
    if constexpr (Base::kFp16) {
      constexpr uint32_t kSign = twice(0x8000), kRest = twice(0x0e00);
      return {codes & (kSign | kRest), ptx::and_or(codes >> 3, kRest, codes << 15 & kSign), turned(8) & (kSign | kRest),
              ptx::and_or(turned(11), kRest, codes << 7 & kSign)};
    } else {
      // The product is three shifts at once, of the four bits that the others leave.
      constexpr uint32_t kBits = twice(0x81c0);
      return {codes & kBits, turned(3) & kBits, turned(6) & kBits, (codes & twice(0x1b)) * 0x4108 & kBits};
    }
  }

  __device__ __forceinline__ static uint4 decode(const typename Base::Granule& granule, int word) {
    const auto times = ptx::multiply_pairs<Element>;
    const uint4 small = values(word ? granule.codes.y : granule.codes.x);
    const uint32_t first = scale(granule.header.x, 32 * word / kSpan);
    const uint32_t second = scale(granule.header.x, (32 * word + 16) / kSpan);
    return {times(small.x, first), times(small.y, first), times(small.z, second), times(small.w, second)};
  }
};

struct Fp4Format : NibbleFormat<Fp4Code, Operands::kFp4, 16, 32> {};

}  // namespace fastbackend::gemm
