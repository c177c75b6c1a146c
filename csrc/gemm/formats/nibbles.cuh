// What the 4-bit formats share. A granule is two words of codes for each lane, and then any scales of its own.
//
// The packer scales each row by a power of two that suits the code's arithmetic, and the row's factor undoes that.
#pragma once

#include "gemm/formats/decoded.cuh"

namespace fastbackend::gemm {

template <class Input, Operands::Kind kKind, int kSpan>
struct NibbleCode {
  using Element = Input;
  static constexpr bool kFp16 = std::is_same_v<Element, Fp16>;
  static constexpr Granules kGranules = Granules::of(kKind, kSpan);

  struct Granule {
    uint2 codes;
    uint2 scales;  // this lane's row's
  };

  __device__ __forceinline__ static Granule load(uint32_t at, uint32_t between) {
    constexpr int kScaleBytes = kGranules.bytes - kNibbleBytes;
    const uint2 codes = ptx::load_shared_8_bytes(at + 8 * ptx::lane());
    if constexpr (kScaleBytes == 64) {
      return {codes, ptx::load_shared_8_bytes(at + kNibbleBytes + ptx::lane() / 4 * 8)};
    } else {
      return {codes, {kScaleBytes ? load_own_row<kScaleBytes>(at + kNibbleBytes) : between}};
    }
  }

  __device__ static void prepare(const Params&, Granule (&)[2]) {}
};

// `Code` is compiled for both types and both spans.
template <template <class, int> class Code, Operands::Kind kKind, int kFineSpan, int kCoarseSpan>
struct NibbleFormat : DecodedFormat<kKind, kFineSpan> {
  template <int kRows, int kTokens>
  __device__ __forceinline__ static void multiply(const Params& params, float (&sums)[kTokens / 2], const Run& run,
                                                  TileOrigin origin, Ring& ring, int warp) {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors[half] = __ldcg(static_cast<const float*>(params.packing.extra) + own_row(params, origin, warp, half));
    }
    const auto multiply_as = [&]<class Element>(Element) {
      params.packing.span == kFineSpan
          ? multiply_decoded<NibbleFormat, Code<Element, kFineSpan>, kRows, kTokens>(params, sums, run, ring, warp)
          : multiply_decoded<NibbleFormat, Code<Element, kCoarseSpan>, kRows, kTokens>(params, sums, run, ring, warp);
    };
    params.fp16 ? multiply_as(Fp16{}) : multiply_as(Bf16{});
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums[i] *= factors[i / 2 % 2];
  }
};

}  // namespace fastbackend::gemm
