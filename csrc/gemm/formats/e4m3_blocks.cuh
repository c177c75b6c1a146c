// e4m3 with scales that change along K, for few tokens and for any weight. Each step is scaled as it is added in fp32.
#pragma once

#include "gemm/formats/block_scales.cuh"
#include "gemm/formats/slabs.cuh"

namespace fastbackend::gemm {

struct BlockFormat : SlabFormat {
  static constexpr TileShape kTiles[] = {{64, 8},  {64, 16},  {64, 32},  {64, 48},  {64, 64},  {64, 96},
                                         {128, 8}, {128, 16}, {128, 32}, {128, 48}, {128, 64}, {128, 96}};
  static constexpr bool kRunsShort = false;
  static constexpr bool kStagesScales = true;

  template <int kRows, int kTokens>
  using Scales = BlockScales<kRows, kTokens, false>;

  static bool takes(const Operands& operands, TileShape) { return operands.in_blocks(); }

  FB_ANYWHERE static constexpr Footprint footprint(TileShape tile) {
    Footprint footprint = footprint_for(tile, 2 * tile.tokens);
    footprint.load_warps = 3;
    footprint.stage_bytes += block_scale_bytes(tile, false);
    return footprint;
  }

  template <int kRows, int kTokens>
  __device__ __forceinline__ static void multiply(const Params& params, float (&sums)[kTokens / 2], const Run& run,
                                                  TileOrigin, Ring& ring, int warp) {
    // A scale for a whole row waits for the end, as it must in the experts' wide tiles, whose bits are the same.
    const bool by_row = params.weight_scale.row_shift == 0 && params.weight_scale.block_stride == 0;
    float products[kTokens / 2] = {}, rows[2] = {};
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll 1
    for (int step = 0; step < run.steps; ++step, ring.advance()) {
      ring.wait_until_full("a full GEMM stage");
      // Read before the MMAs, whose end frees the stage for all four warps.
      const uint32_t row = Scales<kRows, kTokens>::of_weights(ring) + 4 * (16 * warp + ptx::lane() / 4);
      rows[0] = ptx::load_shared_float(row), rows[1] = ptx::load_shared_float(row + 4 * 8);
      const float now[2] = {by_row ? 1 : rows[0], by_row ? 1 : rows[1]};
      float2 tokens[kTokens / 8];
#pragma unroll
      for (int j = 0; j < kTokens / 8; ++j) {
        tokens[j] = ptx::load_shared_floats(Scales<kRows, kTokens>::of_tokens(ring) + 32 * j + 8 * (ptx::lane() % 4));
      }
      const int stage = ring.slot * TileShape{kRows, kTokens}.slab_bytes();
      start_e4m3_step(products, run.weights + stage, run.tokens + stage);
      ptx::wgmma_wait<0>();
      ptx::pin(products);
      run.release(ring);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        sums[i] = fmaf(products[i], (i % 2 ? tokens[i / 4].y : tokens[i / 4].x) * now[i / 2 % 2], sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums[i] *= by_row ? rows[i / 2 % 2] : 1;
  }
};

}  // namespace fastbackend::gemm
