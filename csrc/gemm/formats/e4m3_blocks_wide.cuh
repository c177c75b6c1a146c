// e4m3 with a weight scale for each block of 128 by 128, for many tokens.
//
// Tokens take wgmma's 64-row side here. A thread then has two tokens and few weight scales, so scaling a step costs
// it little more than one FMA for each sum, and one warpgroup does that while the other's MMAs run.
#pragma once

#include "gemm/epilogue/tokens_by_rows.cuh"
#include "gemm/formats/block_scales.cuh"
#include "gemm/formats/slabs.cuh"

namespace fastbackend::gemm {

// Those of a thread's two tokens, and of gate and up in each 64 rows.
template <int kRows, int kTokens>
struct StepScales {
  float tokens[2];
  float2 rows[kRows / 64];

  // This must precede the stage's MMAs, whose end frees it for all four warps.
  __device__ __forceinline__ void read(const Ring& stage, int warp) {
    using Staged = BlockScales<kRows, kTokens, true>;
    stage.wait_until_full("a full GEMM stage");
    const uint32_t token = Staged::of_tokens(stage) + 4 * (16 * warp + ptx::lane() / 4);
    tokens[0] = ptx::load_shared_float(token), tokens[1] = ptx::load_shared_float(token + 4 * 8);
#pragma unroll
    for (int i = 0; i < kRows / 64; ++i) rows[i] = ptx::load_shared_floats(Staged::of_weights(stage) + 8 * i);
  }
};

struct WideBlockFormat : SlabFormat {
  static constexpr TileShape kTiles[] = {{64, 64},  {128, 64},  {192, 64},  {256, 64},
                                         {64, 128}, {128, 128}, {192, 128}, {256, 128}};
  static constexpr bool kRunsShort = false;
  static constexpr bool kStagesScales = true;

  template <int kRows, int kTokens>
  using Sums = TokensByRows<kRows, kTokens>;
  template <int kRows, int kTokens>
  using Scales = BlockScales<kRows, kTokens, true>;

  // Every tile then starts at a multiple of 64 rows, the one that moves back included, and no 64 straddle two blocks.
  static bool takes(const Operands& operands, TileShape) {
    return operands.kind == Operands::kE4m3Blocks && operands.n % 64 == 0;
  }

  FB_ANYWHERE static constexpr Footprint footprint(TileShape tile) {
    const int warps = tile.tokens / 16, registers = tile.rows == 64 ? 128 : tile.rows == 128 ? 168 : 232;
    return {warps, 3, registers, tile.slab_bytes() + block_scale_bytes(tile, true),
            warps * warp_staging_bytes(tile.rows)};
  }

  template <int kRows, int kTokens, bool kScalesWeights = true>
  __device__ __forceinline__ static void multiply(const Params& params, float (&sums)[kRows / 2], const Run& run,
                                                  TileOrigin, Ring& ring, int warp) {
    // The registers hold the products of only half of the tallest tile beside its sums.
    constexpr int kPassRows = kRows == 256 ? 128 : kRows;
    float products[kPassRows / 2] = {};
#pragma unroll
    for (float& sum : sums) sum = 0;
    StepScales<kRows, kTokens> scales;
    scales.read(ring, warp);
#pragma unroll 1
    for (int step = 0; step < run.steps; ++step, ring.advance()) {
      Ring next = ring;
      next.advance();
      const int stage = ring.slot * TileShape{kRows, kTokens}.slab_bytes();
#pragma unroll
      for (int first = 0; first < kRows; first += kPassRows) {
        const bool last = first + kPassRows == kRows;
        start_e4m3_step(products, run.tokens + stage, run.weights + stage + first * kSlabRowBytes);
        // Eight sums repeat two tokens under a row of gate and a row of up.
        float factors[kPassRows / 16];
#pragma unroll
        for (int i = 0; i < kPassRows / 16; ++i) {
          const float2 pair = kScalesWeights ? scales.rows[first / 64 + i / 4] : float2{1, 1};
          factors[i] = scales.tokens[i % 2] * (i / 2 % 2 ? pair.y : pair.x);
        }
        ptx::pin(factors);
        // Under the MMAs, so that nothing but the FMAs lies between their end and the start of the next.
        if (last && step + 1 < run.steps) scales.read(next, warp);
        ptx::wgmma_wait<0>();
        ptx::pin(products);
        if (last) run.release(ring);
#pragma unroll
        for (int i = 0; i < kPassRows / 2; ++i) {
          sums[first / 2 + i] = fmaf(products[i], factors[i / 32 * 4 + i / 2 % 4], sums[first / 2 + i]);
        }
      }
    }
  }
};

}  // namespace fastbackend::gemm
