// What the 4-bit formats share. A granule is two words of codes for each lane, and its header the rows' scales.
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
    uint2 header;  // this lane's row's part
    uint2 codes;

    __device__ void pin() { ptx::pin(codes.x), ptx::pin(codes.y); }
  };

  __device__ __forceinline__ static uint2 load_header(uint32_t at) {
    constexpr int kRowBytes = kGranules.header_bytes / kUnitRows;
    at += ptx::lane() / 4 * kRowBytes;
    if constexpr (kRowBytes == 8) return ptx::load_shared_8_bytes(at);
    return {kRowBytes == 4 ? ptx::load_shared_4_bytes(at) : ptx::load_shared_2_bytes(at)};
  }

  __device__ __forceinline__ static Granule load(uint32_t at, uint2 header) {
    return {header, ptx::load_shared_8_bytes(at + 8 * ptx::lane())};
  }

  __device__ static void prepare(const Params&, Granule (&)[2]) {}
};

constexpr TileShape kNibbleTiles[] = {
    {64, 8},    {64, 16},   {64, 32},  {64, 48},  {64, 64},   {64, 96},   {64, 128},  {128, 8},   {128, 16},
    {128, 32},  {128, 48},  {128, 64}, {128, 80}, {128, 96},  {128, 112}, {128, 128}, {128, 160}, {128, 192},
    {128, 224}, {128, 256}, {192, 64}, {192, 96}, {192, 128}, {192, 160}, {256, 16},  {256, 32},  {256, 64},
};

// `Code` is compiled for both types and both spans.
template <template <class, int> class Code, Operands::Kind kKind, int kFineSpan, int kCoarseSpan>
struct NibbleFormat : DecodedFormat<kKind, kFineSpan> {
  static constexpr auto& kTiles = kNibbleTiles;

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
