// What the formats share whose weights wgmma reads as TMA wrote them. A stage is a slab of weights and one of tokens.
#pragma once

#include "gemm/epilogue/rows_by_tokens.cuh"
#include "gemm/sm90/kernel.cuh"

namespace fastbackend::gemm {

constexpr TileShape kSlabTiles[] = {
    {64, 8},    {64, 16},   {64, 32},   {64, 48},   {64, 64},   {64, 80},   {64, 96},   {64, 112},
    {64, 128},  {128, 8},   {128, 16},  {128, 32},  {128, 48},  {128, 64},  {128, 80},  {128, 96},
    {128, 112}, {128, 128}, {128, 144}, {128, 160}, {128, 176}, {128, 192}, {128, 208}, {128, 224},
    {128, 240}, {128, 256}, {192, 64},  {192, 80},  {192, 96},  {192, 112}, {192, 128}, {192, 144},
    {192, 160}, {192, 176}, {192, 192}, {256, 64},  {256, 80},  {256, 96},  {256, 112}, {256, 128},
};

struct SlabFormat {
  static constexpr bool kRunsShort = true;      // whether `multiply` also runs tiles that are 8 tokens short
  static constexpr bool kStagesScales = false;  // whether a third warp loads `Scales`
  static constexpr bool kCanQuantize = true;    // its gated output
  static constexpr bool kHasHeaders = false;    // whether its loader also uses `header_map`
  static constexpr auto weight_map = slab_weight_map;

  template <bool kMulticast, int kStepSlabs>
  using Weights = Slab<true, kMulticast, kStepSlabs>;
  template <bool kMulticast, int kStepSlabs>
  using Tokens = Slab<false, kMulticast, kStepSlabs>;
  template <int kRows, int kTokens>
  using Sums = RowsByTokens<kRows, kTokens>;

  __device__ static const DenseTiles& tiles(const Params& params) { return params.tiles; }
  FB_ANYWHERE static constexpr int step_slabs(TileShape) { return 1; }  // of tokens
  FB_ANYWHERE static constexpr int weight_bytes(TileShape tile) { return tile.weight_bytes(); }

  // For a thread with accumulators for this many tokens. Narrow tiles leave half of an SM's registers to the kernel
  // before or after.
  FB_ANYWHERE static constexpr Footprint footprint_for(TileShape tile, int columns) {
    Footprint footprint = {tile.rows / 16, 2, 0, tile.slab_bytes(), tile.staging_bytes()};
    const int wanted = columns <= 64 ? 80 : tile.rows == 64 && columns <= 128 ? 128 : 168;
    footprint.registers = lesser(footprint.even_registers(), wanted);
    return footprint;
  }
};

template <int kRows, int kTokens>
__device__ __forceinline__ void hand_over(const Run& run, int step, int warp) {
  if (kRows == 128 && kTokens >= 192 && step == run.hand_over) {
    warp < 4 ? ptx::named_arrive(kAllConsumers, 2 * kRows) : ptx::named_sync(kAllConsumers, 2 * kRows);
  }
}

// The weight row of a thread's first or second accumulators, held within the weight.
__device__ __forceinline__ int own_row(const Params& params, TileOrigin origin, int warp, int half) {
  const int first = origin.row + 16 * warp;
  return lesser((params.gated ? first / 2 + half * (params.n / 2) : first + 8 * half) + ptx::lane() / 4, params.n - 1);
}

// Multiplies the first kWidth tokens of each stage.
template <class Input, int kRows, int kTokens, int kWidth, bool kAdds>
__device__ __forceinline__ void multiply_width(float (&all_sums)[kTokens / 2], const Run& run, Ring& ring, int warp) {
  // MMAs left in flight hold their stage longer. That pays only where a step is too short to hide the gap after it.
  // The scales of a tall e4m3 tile make ptxas serialize them.
  constexpr int kInFlight = kTokens >= 48 && kRows * kTokens <= 128 * 96 && (kRows <= 128 || sizeof(Input) == 2);
  auto& sums = reinterpret_cast<float (&)[kWidth / 2]>(all_sums);

  Ring previous = ring;
  ptx::pin(sums);
#pragma unroll 1
  for (int step = 0; step < run.steps; ++step, ring.advance()) {
    hand_over<kRows, kTokens>(run, step, warp);
    ring.wait_until_full("a full GEMM stage");
    const int stage = ring.slot * TileShape{kRows, kTokens}.slab_bytes();
    ptx::wgmma_begin();
#pragma unroll
    for (int bytes = 0; bytes < kSlabRowBytes; bytes += 32) {
      ptx::wgmma<Input>(sums, run.weights + stage + bytes, run.tokens + stage + bytes, kAdds || step > 0 || bytes > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<kInFlight>();
    if (step >= kInFlight) run.release(kInFlight ? previous : ring);
    previous = ring;
  }
  if constexpr (kInFlight) ptx::wgmma_wait<0>(), run.release(previous);
  ptx::pin(sums);
}

// Starts one step's MMAs into `products`, from zero.
template <int kCount>
__device__ __forceinline__ void start_e4m3_step(float (&products)[kCount], ptx::Operand a, ptx::Operand b) {
  ptx::pin(products);
  ptx::wgmma_begin();
#pragma unroll
  for (int bytes = 0; bytes < kSlabRowBytes; bytes += 32) ptx::wgmma<E4m3>(products, a + bytes, b + bytes, bytes > 0);
  ptx::wgmma_commit();
}

// Sums a run of steps in the tensor cores, from zero unless kAdds. Only this short loop is compiled for each type and
// width, and the rest of a kernel once for all.
template <class Input, int kRows, int kTokens, bool kAdds = false>
__device__ __forceinline__ void multiply_run(const Params& params, float (&sums)[kTokens / 2], const Run& run,
                                             Ring& ring, int warp) {
  if constexpr (TileShape{kRows, kTokens}.can_run_short()) {
    if (params.config.tile.tokens < kTokens) {
      return multiply_width<Input, kRows, kTokens, kTokens - 8, kAdds>(sums, run, ring, warp);
    }
  }
  multiply_width<Input, kRows, kTokens, kTokens, kAdds>(sums, run, ring, warp);
}

}  // namespace fastbackend::gemm
