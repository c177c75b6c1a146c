// Large tiles for a K over which the tensor cores' 14-bit sums of e4m3 products would stall.
//
// These tiles have no room for a second set of accumulators, but they have for half of one. After each run the upper
// 16 bits of every total move there, and what they leave out, at most 2^-7 of it, stays to start the next run.
#include "gemm/formats/row_scales.cuh"
#include "gemm/formats/slabs.cuh"

namespace fastbackend::gemm {

struct LongE4m3Format : SlabFormat {
  static constexpr TileShape kTiles[] = {{128, 160}, {128, 192}, {128, 224}, {128, 256}};
  // On an H100 at 8192 x 5120 x 25600, runs of 16 steps take 2% longer and runs of 8 take 7% longer.
  static constexpr int kRunSteps = 32;

  // A tile that moves back must pair the same rows as the one that it overlaps, or they could write different bits.
  static bool takes(const Operands& operands, TileShape) {
    return operands.kind == Operands::kE4m3 && !operands.invariant && operands.n % 16 == 0;
  }

  FB_ANYWHERE static constexpr Footprint footprint(TileShape tile) {
    Footprint footprint = footprint_for(tile, tile.tokens);
    footprint.registers = 232;
    return footprint;
  }

  template <int kRows, int kTokens>
  __device__ __forceinline__ static void multiply(const Params& params, float (&sums)[kTokens / 2], Run run,
                                                  TileOrigin origin, Ring& ring, int warp) {
    RowScales<kTokens> scales;
    scales.load(params, origin, warp);
    // The first of a pair takes the second's bits for the end of its mantissa, which is harmless as it is consistent.
    uint32_t pairs[kTokens / 4] = {};
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll 1
    for (int left = run.steps;; run.hand_over -= kRunSteps) {
      run.steps = lesser(kRunSteps, left);
      multiply_run<E4m3, kRows, kTokens, true>(params, sums, run, ring, warp);
      for_each_pair(sums, pairs, [](float& first, float& second, uint32_t pair) {
        first += __uint_as_float(pair), second += __uint_as_float(pair << 16);
      });
      if ((left -= kRunSteps) <= 0) break;
      for_each_pair(sums, pairs, [](float& first, float& second, uint32_t& pair) {
        pair = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x3276);
        first -= __uint_as_float(pair), second -= __uint_as_float(pair << 16);
      });
    }
    scales.apply(sums);
  }

  // Both sums of a pair are one token's, so that no token's bits depend on another's.
  template <int kCount, class Visit>
  __device__ __forceinline__ static void for_each_pair(float (&sums)[kCount], uint32_t (&pairs)[kCount / 2],
                                                       Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) visit(sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2], pairs[i]);
  }
};

Format e4m3_long() { return compile_format<LongE4m3Format>("e4m3_long"); }

}  // namespace fastbackend::gemm
