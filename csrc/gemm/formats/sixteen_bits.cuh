// bf16 or fp16, in one kernel.
#pragma once

#include "gemm/formats/slabs.cuh"

namespace fastbackend::gemm {

struct SixteenBitFormat : SlabFormat {
  static constexpr auto& kTiles = kSlabTiles;
  static constexpr bool kCanQuantize = false;

  static bool takes(const Operands& operands, TileShape) { return operands.kind == Operands::kSixteenBits; }
  FB_ANYWHERE static constexpr Footprint footprint(TileShape tile) { return footprint_for(tile, tile.tokens); }

  template <int kRows, int kTokens>
  __device__ __forceinline__ static void multiply(const Params& params, float (&sums)[kTokens / 2], const Run& run,
                                                  TileOrigin, Ring& ring, int warp) {
    params.fp16 ? multiply_run<Fp16, kRows, kTokens>(params, sums, run, ring, warp)
                : multiply_run<Bf16, kRows, kTokens>(params, sums, run, ring, warp);
  }
};

}  // namespace fastbackend::gemm
