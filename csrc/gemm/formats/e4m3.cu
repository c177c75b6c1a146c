// e4m3 with a scale for each row or for all, which apply once a tile is summed.
#include "gemm/formats/row_scales.cuh"
#include "gemm/formats/slabs.cuh"

namespace fastbackend::gemm {

struct E4m3Format : SlabFormat {
  static constexpr auto& kTiles = kSlabTiles;
  static constexpr int kPromotedSteps = 8, kLongestUnpromotedK = 16384;

  // Tensor cores keep only about 14 bits of a sum of e4m3 products. These tiles have the registers to add short sums
  // to a second set of accumulators in fp32.
  FB_ANYWHERE static constexpr bool promotes(TileShape tile) { return tile.rows <= 128 && tile.tokens <= 128; }

  static bool takes(const Operands& operands, TileShape tile) {
    return operands.kind == Operands::kE4m3 &&
           (promotes(tile) || (operands.k <= kLongestUnpromotedK && !operands.invariant));
  }

  FB_ANYWHERE static constexpr Footprint footprint(TileShape tile) {
    return footprint_for(tile, promotes(tile) ? 2 * tile.tokens : tile.tokens);
  }

  template <int kRows, int kTokens>
  __device__ __forceinline__ static void multiply(const Params& params, float (&sums)[kTokens / 2], Run run,
                                                  TileOrigin origin, Ring& ring, int warp) {
    constexpr bool kPromotes = promotes({kRows, kTokens});
    RowScales<kTokens> scales;
    scales.load(params, origin, warp);
    // The tallest tiles need no zeros, but these free their registers for the loads above.
#pragma unroll
    for (int i = 0; (kPromotes || kRows == 256) && i < kTokens / 2; ++i) sums[i] = 0;
    if constexpr (kPromotes) {
      float products[kTokens / 2] = {};
#pragma unroll 1
      for (int left = run.steps; left > 0; left -= kPromotedSteps) {
        run.steps = lesser(kPromotedSteps, left);
        multiply_run<E4m3, kRows, kTokens>(params, products, run, ring, warp);
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) sums[i] += products[i];
      }
    } else {
      multiply_run<E4m3, kRows, kTokens>(params, sums, run, ring, warp);
    }
    scales.apply(sums);
  }
};

Format e4m3() { return compile_format<E4m3Format>("e4m3"); }

}  // namespace fastbackend::gemm
