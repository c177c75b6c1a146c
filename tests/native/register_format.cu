// The smallest format that differs from the shipped ones as one for packed weights would: its steps are longer, and
// its weights reach wgmma from registers. It is not part of the library, since 16-bit weights gain nothing by that.
#include "gemm/formats/slabs.cuh"

namespace fastbackend::gemm {

struct RegisterFormat : SlabFormat {
  static constexpr TileShape kTiles[] = {{64, 8}, {128, 208}};
  static constexpr int kStepSlabs = 2;
  static constexpr bool kRunsShort = false, kCanQuantize = false;

  static bool takes(const Operands& operands, TileShape) { return operands.kind == Operands::kSixteenBits; }
  FB_ANYWHERE static constexpr int step_slabs(TileShape) { return kStepSlabs; }
  FB_ANYWHERE static constexpr int weight_bytes(TileShape tile) { return kStepSlabs * tile.weight_bytes(); }
  FB_ANYWHERE static constexpr Footprint footprint(TileShape tile) {
    Footprint footprint = footprint_for(tile, tile.tokens);
    footprint.stage_bytes *= kStepSlabs;
    return footprint;
  }

  template <int kRows, int kTokens>
  __device__ __forceinline__ static void multiply(const Params& params, float (&sums)[kTokens / 2], const Run& run,
                                                  TileOrigin, Ring& ring, int warp) {
    params.fp16 ? multiply_as<Fp16, kRows, kTokens>(sums, run, ring, warp)
                : multiply_as<Bf16, kRows, kTokens>(sums, run, ring, warp);
  }

  template <class Element, int kRows, int kTokens>
  __device__ __forceinline__ static void multiply_as(float (&sums)[kTokens / 2], const Run& run, Ring& ring, int warp) {
    const int lane = ptx::lane();
#pragma unroll 1
    for (int step = 0; step < run.steps; ++step, ring.advance()) {
      ring.wait_until_full("a full GEMM stage");
      const int stage = ring.slot * operand_bytes<RegisterFormat>({kRows, kTokens});
      uint32_t weights[4 * kStepSlabs][4];
#pragma unroll
      for (int i = 0; i < 4 * kStepSlabs; ++i) {
        const int row = i / 4 * kRows + 16 * warp + lane % 16, vector = (i % 4 * 2 + lane / 16) ^ lane % 8;
        ptx::load_matrices(weights[i], run.first_stage + stage + row * kSlabRowBytes + 16 * vector);
      }
      ptx::pin(weights), ptx::pin(sums);
      ptx::wgmma_begin();
#pragma unroll
      for (int i = 0; i < 4 * kStepSlabs; ++i) {
        const ptx::Operand tokens = run.tokens + stage + i / 4 * kTokens * kSlabRowBytes + i % 4 * 32;
        ptx::wgmma<Element>(sums, weights[i], tokens, step > 0 || i > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
      run.release(ring);
    }
  }
};

Format register_format() { return compile_format<RegisterFormat>("register_format"); }

}  // namespace fastbackend::gemm
