// What the formats share whose weights are decoded in registers. A stage is a run of granules for each unit, their
// headers, and as many slabs of tokens. Each warp decodes its two units for the next MMAs while the last ones run.
//
// A format gives `multiply_decoded` a code:
//
//   Element                 what the weights become
//   kGranules               how they are stored
//   Granule                 a lane's part of one, with `header` and a `pin` for what `decode` reads
//   load_header, load       read those
//   prepare(params, pair)   whatever must be done to the warp's two granules before they are decoded
//   decode(granule, word)   the lane's four registers of one unit for two MMAs: word 0 for the first 32 of K, then 1
#pragma once

#include "gemm/formats/slabs.cuh"
#include "gemm/sm90/units.cuh"
#include "ptx/pairs.cuh"

namespace fastbackend::gemm {

// A stage has room for the headers of `kFinestSpan`, which are the largest.
template <Operands::Kind kKind, int kFinestSpan>
struct DecodedFormat : SlabFormat {
  static constexpr bool kRunsShort = false, kCanQuantize = false, kHasHeaders = true;
  static constexpr bool kHasOneCode = kKind == Operands::kLossless;
  static constexpr auto weight_map = unit_weight_map;

  template <bool kMulticast, int kStepSlabs>
  using Weights = Units<Granules::of(kKind, kFinestSpan).bytes, kMulticast, kStepSlabs>;

  static bool takes(const Operands& operands, TileShape) { return operands.kind == kKind; }

  // A step has a fixed cost, so small tiles take long ones.
  FB_ANYWHERE static constexpr int step_slabs(TileShape tile) {
    if (kKind == Operands::kLossless) return tile.rows == 64 ? 2 : 1;
    return tile.rows == 64 && tile.tokens <= 64 ? 4 : tile.tokens <= 128 ? 2 : 1;
  }

  // Whether a step's last MMAs complete before the next step starts. Left in flight, they hold their stage for longer
  // and take more registers.
  FB_ANYWHERE static constexpr bool drains(TileShape tile) {
    return tile.tokens <= (kKind == Operands::kLossless || tile.rows == 192 ? 32 : 64);
  }

  FB_ANYWHERE static constexpr int weight_bytes(TileShape tile) {
    const int bytes = tile.rows / kUnitRows * Granules::of(kKind, kFinestSpan).unit_bytes(step_slabs(tile));
    return ceil_div(bytes, 1024) * 1024;
  }

  // Narrow tiles of up to 128 rows leave half of an SM's registers to the kernel before or after.
  FB_ANYWHERE static constexpr Footprint footprint(TileShape tile) {
    const auto [rows, tokens] = tile;
    const int registers = rows == 256    ? 96
                          : rows == 192  ? (tokens <= 96    ? 128
                                            : tokens <= 160 ? 152
                                                            : 160)
                          : tokens <= 64 ? (rows == 64 ? 104 : 80)
                                         : (tokens <= 192 ? 168 : 232);
    return {rows / 16, 2, registers, operand_bytes<DecodedFormat>(tile), tile.staging_bytes()};
  }
};

// Where a warp's two units lie in a stage.
template <class Code, int kRows, int kSlabs>
struct WarpUnits {
  static constexpr Granules kGranules = Code::kGranules;
  static constexpr int kUnits = kRows / kUnitRows, kUnitBytes = kSlabs * kGranules.bytes;

  uint32_t granules, headers[2];

  // With a gate, the headers of gate come first and then those of up. Without `uniform`, ptxas would work these out
  // again at every step, between the barrier and the loads.
  __device__ __forceinline__ WarpUnits(const Params& params, uint32_t first_stage, int warp)
      : granules(ptx::uniform(first_stage + 2 * warp * kUnitBytes)) {
    const int first = params.gated ? warp : 2 * warp, apart = params.gated ? kUnits / 2 : 1;
    headers[0] = ptx::uniform(first_stage + kUnits * kUnitBytes + first * kGranules.header_bytes);
    headers[1] = ptx::uniform(headers[0] + apart * kGranules.header_bytes);
  }

  __device__ __forceinline__ void load(typename Code::Granule (&step)[kSlabs][2], int stage, int slab) const {
    constexpr int kShift = kGranules.header_shift;
#pragma unroll
    for (int unit = 0; unit < 2; ++unit) {
      const uint32_t header = headers[unit] + stage + (slab >> kShift) * kUnits * kGranules.header_bytes;
      step[slab][unit] = Code::load(granules + stage + unit * kUnitBytes + slab * kGranules.bytes,
                                    slab & kShift ? step[slab - 1][unit].header : Code::load_header(header));
    }
  }
};

// Decodes the weights of kBatch MMAs, from a slab's `first`, and starts them.
template <class Code, int kBatch, int kCount>
__device__ __forceinline__ void start_batch(float (&sums)[kCount], typename Code::Granule (&pair)[2], int first,
                                            ptx::Operand tokens, bool adds) {
  // Were decoding to move before the wait that frees its registers, ptxas would serialize the MMAs.
  pair[0].pin(), pair[1].pin();
  uint32_t fragments[kBatch][4];
#pragma unroll
  for (int i = 0; i < kBatch; i += 2) {
#pragma unroll
    for (int unit = 0; unit < 2; ++unit) {
      const uint4 weights = Code::decode(pair[unit], (first + i) / 2);
      fragments[i][unit] = weights.x, fragments[i][2 + unit] = weights.y;
      fragments[i + 1][unit] = weights.z, fragments[i + 1][2 + unit] = weights.w;
    }
  }
  ptx::pin(fragments);
  ptx::wgmma_begin();
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    ptx::wgmma<typename Code::Element>(sums, fragments[i], tokens + 32 * (first + i), adds || i > 0);
  }
  ptx::wgmma_commit();
}

// At most two batches of MMAs are in flight, and the older completes before the next is decoded into its registers.
template <class F, class Code, int kRows, int kTokens>
__device__ __forceinline__ void multiply_decoded(const Params& params, float (&sums)[kTokens / 2], const Run& run,
                                                 Ring& ring, int warp) {
  constexpr TileShape kTile{kRows, kTokens};
  constexpr int kSlabs = F::step_slabs(kTile), kBatch = kSlabs > 1 && kTokens <= 32 ? 4 : 2;
  constexpr bool kDrains = F::drains(kTile);
  // So that a step's loads and `prepare` run under both batches. ptxas allows it only in a kernel with one such loop.
  constexpr bool kWaitsLate = !kDrains && F::kHasOneCode;
  constexpr int kSlabsAtOnce = kRows == 64 || kBatch == 4 ? kSlabs : 1;  // that the registers have room for
  const WarpUnits<Code, kRows, kSlabs> units(params, run.first_stage, warp);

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
#pragma unroll
    for (int slab = 0; slab < kSlabsAtOnce; ++slab) units.load(granules, stage, slab);
#pragma unroll
    for (int mma = 0; mma < 4 * kSlabs; mma += kBatch) {
      const int slab = mma / 4;
      if (mma % 4 == 0 && slab >= kSlabsAtOnce) units.load(granules, stage, slab);
      if (mma % 4 == 0) Code::prepare(params, granules[slab]);
      if (kWaitsLate && mma == 0) ptx::wgmma_wait<1>();
      const ptx::Operand tokens = run.tokens + stage + slab * kTokens * kSlabRowBytes;
      start_batch<Code, kBatch>(sums, granules[slab], mma % 4, tokens, step > 0 || mma > 0);
      if (mma + kBatch < 4 * kSlabs || !(kDrains || kWaitsLate)) ptx::wgmma_wait<1>();
      if (!kDrains && mma == 0 && step > 0) run.release(previous);
    }
    if (kDrains) ptx::wgmma_wait<0>(), run.release(ring);
    previous = ring;
    ring.advance();
  } while (++step < run.steps);
  if constexpr (!kDrains) ptx::wgmma_wait<0>(), run.release(previous);
  ptx::pin(sums);
}

}  // namespace fastbackend::gemm
