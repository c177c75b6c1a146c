// The shapes that the GEMM kernel comes in, and what each needs of shared memory.
#pragma once

#include "common/math.h"
#include "common/tensor.h"

namespace fastbackend::gemm {

// Weights take wgmma's fixed 64-row side, one warpgroup for each 64, and tokens take its flexible side.
struct TileShape {
  int rows;
  int tokens;

  constexpr bool operator==(const TileShape&) const = default;

  // A kernel also runs tiles that are 8 tokens short of its own, in the same registers and shared memory.
  FB_ANYWHERE constexpr bool can_run_short() const { return tokens >= 64; }
  FB_ANYWHERE constexpr TileShape of_kernel() const {
    return {rows, tokens > 48 && tokens % 16 == 8 ? tokens + 8 : tokens};
  }

  FB_ANYWHERE constexpr int warpgroups() const { return rows / 64; }
  FB_ANYWHERE constexpr int threads() const { return 128 * warpgroups() + 64; }
  FB_ANYWHERE constexpr int weight_bytes() const { return rows * kSlabRowBytes; }
  FB_ANYWHERE constexpr int stage_bytes() const { return (rows + tokens) * kSlabRowBytes; }

  // A warpgroup's output leaves in chunks of tokens through two buffers. Each warp stores one box of a chunk.
  FB_ANYWHERE constexpr int box_tokens() const { return lesser(tokens, 16); }
  FB_ANYWHERE constexpr int chunk_tokens() const { return tokens > 224 ? 64 : lesser(tokens, 32); }
  FB_ANYWHERE constexpr int staging_bytes() const { return 2 * warpgroups() * chunk_tokens() * kSlabRowBytes; }

  // Tensor cores keep only about 14 bits of a sum of e4m3 products. These tiles have the registers to add short sums
  // to a second set of accumulators in fp32, which is also where block scales apply.
  FB_ANYWHERE constexpr bool promotes() const { return rows <= 128 && tokens <= 128; }

  // Partial sums are fp32 [tokens, rows], padded against bank conflicts. They reuse the ring.
  FB_ANYWHERE constexpr int partial_row_bytes() const { return 4 * (rows + 4); }
};

// One kernel each.
constexpr TileShape kTileShapes[] = {
    {64, 8},    {64, 16},   {64, 32},   {64, 48},   {64, 64},   {64, 80},   {64, 96},   {64, 112},
    {64, 128},  {128, 8},   {128, 16},  {128, 32},  {128, 48},  {128, 64},  {128, 80},  {128, 96},
    {128, 112}, {128, 128}, {128, 144}, {128, 160}, {128, 176}, {128, 192}, {128, 208}, {128, 224},
    {128, 240}, {128, 256}, {192, 64},  {192, 80},  {192, 96},  {192, 112}, {192, 128}, {192, 144},
    {192, 160}, {192, 176}, {192, 192}, {256, 64},  {256, 80},  {256, 96},  {256, 112}, {256, 128},
};

// The longest e4m3 sum for a tile that does not promote.
constexpr int kMaxUnpromotedK = 16384;
// And for one that does, in steps of 128.
constexpr int kPromotedSteps = 8;

// What neighbouring CTAs load once for all: two or four share their tokens, two their weights, or both at once.
enum Multicast : int { kSharesNothing = 0, kSharesTokens = 1, kSharesWeights = 2, kFourShareTokens = 4 };
constexpr int kMulticasts[] = {0, 1, 2, 3, 4, 6};

// Two GEMMs of this size and the norm between them fit on one SM, so each starts loading while the one before ends.
constexpr int kHalfSmBytes = 112 * 1024 + 384;

constexpr int kMaxStages = 16;
constexpr int kMaxCluster = 8;
constexpr int kBarrierBytes = 16 * kMaxStages + 16;

struct Config {
  TileShape tile;
  int splits;     // of K, across a cluster
  int multicast;  // a sum of `Multicast`
  int stages;
  int tail_tokens;  // if not 0, the weight rows past the last full wave get a second launch, with 128 rows by this many

  // The CTAs that multicast to each other are a group. Its members run through tiles of rows first, then of tokens.
  FB_ANYWHERE int token_sharers() const { return multicast & kFourShareTokens ? 4 : 1 + (multicast & kSharesTokens); }
  FB_ANYWHERE int weight_sharers() const { return multicast & kSharesWeights ? 2 : 1; }
  FB_ANYWHERE int group() const { return token_sharers() * weight_sharers(); }
  FB_ANYWHERE int cluster() const { return group() * splits; }

  // A cluster cannot span the chip's unequal groups of SMs, so larger ones leave some out.
  int clusters_at_once(int sms) const {
    constexpr int kUsableOf132[] = {132, 132, 117, 120, 110, 102, 105, 120};
    return greater(1, sms * kUsableOf132[cluster() - 1] / 132 / cluster());
  }

  // The barriers come last. `reduces` selects the epilogue that sums across the cluster.
  FB_ANYWHERE int shared_bytes(bool reduces) const {
    const TileShape room = tile.of_kernel();
    const int ring = stages * room.stage_bytes();
    return kBarrierBytes +
           (reduces ? greater(ring, room.tokens * room.partial_row_bytes()) : ring + room.staging_bytes());
  }
};

// Why no kernel runs this way, or null.
const char* config_problem(const Config& config);

// Of the second launch.
Config tail_config(const Config& config);

}  // namespace fastbackend::gemm
