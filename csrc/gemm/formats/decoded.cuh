// What the formats share whose weights are decoded in registers. A stage is a run of granules for each unit, and as
// many slabs of tokens. Each warp decodes its two units for the next MMAs while the last ones run.
//
// A format gives `multiply_decoded` a code:
//
//   Element              what the weights become
//   kGranules            how they are stored
//   Granule              a lane's part of one
//   load(at, between)    reads that, given its row's bits of the scales between two granules
//   prepare(params, ..)  whatever must be done to the warp's two granules before they are decoded
//   decode(.., word)     the lane's four registers of one unit for two MMAs: word 0 for the first 32 of K, then 1
#pragma once

#include "gemm/formats/slabs.cuh"
#include "gemm/sm90/units.cuh"
#include "ptx/pairs.cuh"

namespace fastbackend::gemm {

#ifdef FB_TILES
constexpr TileShape kDecodedTiles[] = {FB_TILES};
#else
constexpr TileShape kDecodedTiles[] = {
    {64, 8},    {64, 16},   {64, 32},  {64, 48},  {64, 64},   {64, 96},   {64, 128},  {128, 8},   {128, 16},
    {128, 32},  {128, 48},  {128, 64}, {128, 80}, {128, 96},  {128, 112}, {128, 128}, {128, 160}, {128, 192},
    {128, 224}, {128, 256}, {192, 64}, {192, 96}, {192, 128}, {192, 160}, {256, 16},  {256, 32},  {256, 64},
};
#endif

// A stage has room for the granules of `kFinestSpan`, which are the largest.
template <Operands::Kind kKind, int kFinestSpan>
struct DecodedFormat : SlabFormat {
  static constexpr auto& kTiles = kDecodedTiles;
  static constexpr bool kRunsShort = false, kCanQuantize = false;
  static constexpr int kShareRows = 64;  // which start on a multiple of 128 bytes, as TMA requires
  static constexpr auto weight_map = unit_weight_map;

  template <bool kMulticast, int kStepSlabs>
  using Weights = Units<kMulticast, kStepSlabs>;

  static bool takes(const Operands& operands, TileShape) { return operands.kind == kKind; }

  // A step has a fixed cost, so narrow tiles take long ones.
  FB_ANYWHERE static constexpr int step_slabs(TileShape tile) {
    if (kKind == Operands::kLossless) return tile.rows == 64 && tile.tokens <= 64 ? 2 : 1;
    return tile.rows == 64 && tile.tokens <= 32 ? 4 : tile.tokens <= 128 ? 2 : 1;
  }

  FB_ANYWHERE static constexpr int weight_bytes(TileShape tile) {
    return ceil_div(tile.rows / kUnitRows * Granules::of(kKind, kFinestSpan).run_bytes(step_slabs(tile)), 1024) * 1024;
  }

  FB_ANYWHERE static constexpr Footprint footprint(TileShape tile) {
    Footprint footprint = footprint_for(tile, tile.tokens);
    footprint.stage_bytes = operand_bytes<DecodedFormat>(tile);
    if (tile.rows == 64 && tile.tokens <= 64) footprint.registers = 104;
    if (tile.rows == 256) footprint.registers = footprint.even_registers();
    if (tile.rows == 192 && tile.tokens > 128) footprint.registers = 152;
    if (tile.tokens > 192) footprint.registers = 232;
    return footprint;
  }
};

// `shared` is 0, 16 or 32 bytes for a unit's eight rows.
template <int kBytes>
__device__ __forceinline__ uint32_t load_own_row(uint32_t shared) {
  const uint32_t at = shared + ptx::lane() / 4 * (kBytes / kUnitRows);
  return kBytes == 0 ? 0 : kBytes == 16 ? ptx::load_shared_2_bytes(at) : ptx::load_shared_4_bytes(at);
}

// The warp's two granules for one slab of a step. `odd` says that a step of one slab has the second of a pair.
template <class Code, int kSlabs>
__device__ __forceinline__ void load_granules(typename Code::Granule (&pair)[2], uint32_t (&between)[2], uint32_t units,
                                              int slab, bool odd) {
  constexpr Granules kGranules = Code::kGranules;
  const bool scales_first = kSlabs == 1 && odd;
#pragma unroll
  for (int unit = 0; unit < 2; ++unit) {
    const uint32_t at = units + unit * kGranules.run_bytes(kSlabs) + kGranules.run_bytes(slab);
    if (slab % 2 == 0) between[unit] = load_own_row<kGranules.between>(at + (scales_first ? 0 : kGranules.bytes));
    pair[unit] = Code::load(at + (scales_first ? kGranules.between : 0), between[unit]);
  }
}

#ifndef FB_DRAIN
#define FB_DRAIN 64
#endif
#ifndef FB_CHUNK
#define FB_CHUNK 32
#endif

template <class F, class Code, int kRows, int kTokens>
__device__ __forceinline__ void multiply_decoded(const Params& params, float (&sums)[kTokens / 2], const Run& run,
                                                 Ring& ring, int warp) {
  constexpr TileShape kTile{kRows, kTokens};
  constexpr int kSlabs = F::step_slabs(kTile);
  // MMAs start in batches, from two sets of registers in turn. Short ones are many to a batch.
  constexpr int kBatch = kSlabs > 1 && kTokens <= FB_CHUNK ? 4 : 2;
  // A batch that is left in flight holds its stage until the next has arrived, which a tile that waits for memory
  // cannot afford.
  constexpr bool kDrains = kTokens <= FB_DRAIN;
  constexpr bool kLoadsAhead = kRows == 64 || kBatch == 4;  // the other tiles lack the registers
  const uint32_t units = run.first_stage + 2 * warp * Code::kGranules.run_bytes(kSlabs);

  uint32_t fragments[2][kBatch][4];
  Ring previous = ring;
  int step = 0;
  ptx::pin(sums);
  // If a tile could have no steps, ptxas would serialize the MMAs of the formats that scale their sums.
#pragma unroll 1
  do {
    hand_over<kRows, kTokens>(run, step, warp);
    ring.wait_until_full("a full GEMM stage");
    const int stage = ring.slot * operand_bytes<F>(kTile);
    typename Code::Granule granules[kSlabs][2];
    uint32_t between[2];
    const auto load = [&](int slab) {
      load_granules<Code, kSlabs>(granules[slab], between, units + stage, slab, (run.first_step + step) & 1);
    };
#pragma unroll
    for (int slab = 0; slab < (kLoadsAhead ? kSlabs : 1); ++slab) load(slab);
#pragma unroll
    for (int first = 0; first < 4 * kSlabs; first += kBatch) {
      auto& pair = granules[first / 4];
      auto& batch = fragments[first / kBatch % 2];
      if (first % 4 == 0) Code::prepare(params, pair);
#pragma unroll
      for (int i = 0; i < kBatch; i += 2) {
#pragma unroll
        for (int unit = 0; unit < 2; ++unit) {
          const uint4 weights = Code::decode(pair[unit], (first + i) % 4 / 2);
          batch[i][unit] = weights.x, batch[i][2 + unit] = weights.y;
          batch[i + 1][unit] = weights.z, batch[i + 1][2 + unit] = weights.w;
        }
      }
      ptx::pin(batch);
      ptx::wgmma_begin();
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        const ptx::Operand tokens = run.tokens + stage + (i / 4 * kTokens * kSlabRowBytes + i % 4 * 32);
        ptx::wgmma<typename Code::Element>(sums, batch[i - first], tokens, step > 0 || i > 0);
      }
      ptx::wgmma_commit();
      if (!kLoadsAhead && (first + kBatch) % 4 == 0 && first + kBatch < 4 * kSlabs) load(first / 4 + 1);
      kDrains&& first + kBatch == 4 * kSlabs ? ptx::wgmma_wait<0>() : ptx::wgmma_wait<1>();
      if (!kDrains && first == 0 && step > 0) run.release(previous);
    }
    if (kDrains) run.release(ring);
    previous = ring;
    ring.advance();
  } while (++step < run.steps);
  if constexpr (!kDrains) ptx::wgmma_wait<0>(), run.release(previous);
  ptx::pin(sums);
}

}  // namespace fastbackend::gemm
