// The ways to launch a GEMM, and what each needs of an SM.
#pragma once

#include "common/math.h"
#include "common/tensor.h"

namespace fastbackend::gemm {

// In most formats weights take wgmma's fixed 64-row side, one warpgroup for each 64, and tokens its flexible side.
struct TileShape {
  int rows;
  int tokens;

  constexpr bool operator==(const TileShape&) const = default;

  // A kernel may also run tiles that are 8 tokens short of its own, in the same registers and shared memory.
  FB_ANYWHERE constexpr bool can_run_short() const { return tokens >= 64; }
  FB_ANYWHERE constexpr TileShape of_kernel() const {
    return {rows, tokens > 48 && tokens % 16 == 8 ? tokens + 8 : tokens};
  }

  FB_ANYWHERE constexpr int warpgroups() const { return rows / 64; }
  FB_ANYWHERE constexpr int weight_bytes() const { return rows * kSlabRowBytes; }
  FB_ANYWHERE constexpr int slab_bytes() const { return (rows + tokens) * kSlabRowBytes; }

  // A warpgroup's output leaves in chunks of tokens through two buffers. Each warp stores one box of a chunk.
  FB_ANYWHERE constexpr int box_tokens() const { return lesser(tokens, 16); }
  FB_ANYWHERE constexpr int chunk_tokens() const { return tokens > 224 ? 64 : lesser(tokens, 32); }
  FB_ANYWHERE constexpr int staging_bytes() const { return 2 * warpgroups() * chunk_tokens() * kSlabRowBytes; }

  // Partial sums are fp32 [tokens, rows], padded against bank conflicts. They reuse the ring.
  FB_ANYWHERE constexpr int partial_row_bytes() const { return 4 * (rows + 4); }
};

// What the kernel for a tile takes of an SM.
struct Footprint {
  int multiply_warps, load_warps;
  int registers;  // of a thread that multiplies
  int stage_bytes;
  int staging_bytes;

  // An equal share of the busiest scheduler's 512 for each lane. A kernel that needs more takes them from its loaders.
  FB_ANYWHERE constexpr int even_registers() const { return 512 / (multiply_warps / 4 + 1) / 8 * 8; }
  FB_ANYWHERE constexpr bool moves_registers() const { return registers > even_registers(); }
  FB_ANYWHERE constexpr int loader_registers() const {
    return even_registers() - multiply_warps / 4 * (registers - even_registers());
  }
  FB_ANYWHERE constexpr int threads() const { return 32 * (multiply_warps + (moves_registers() ? 4 : load_warps)); }
};

// What neighbouring CTAs load once for all: two or four share their tokens, two their weights, or both at once.
enum Multicast : int { kSharesNothing = 0, kSharesTokens = 1, kSharesWeights = 2, kFourShareTokens = 4 };
constexpr int kMulticasts[] = {0, 1, 2, 3, 4, 6};

// Two GEMMs of this size and the norm between them fit on one SM, so each starts loading while the one before ends.
constexpr int kHalfSmBytes = 112 * 1024 + 384;

constexpr int kMaxStages = 16;
constexpr int kMaxCluster = 8;
// A cluster of this many CTAs, all splits of K, fits only where a GPC has as many SMs: on a chip of 132.
constexpr int kWideCluster = 16;
constexpr int kSmsForWideCluster = 132;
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
    return greater(1, sms * (cluster() > kMaxCluster ? 112 : kUsableOf132[cluster() - 1]) / 132 / cluster());
  }

  // The barriers come last. `reduces` selects the epilogue that sums across the cluster.
  int shared_bytes(const Footprint& footprint, bool reduces) const {
    const int ring = stages * footprint.stage_bytes, partial_sums = tile.of_kernel().tokens * tile.partial_row_bytes();
    return kBarrierBytes + (reduces ? greater(ring, partial_sums) : ring + footprint.staging_bytes);
  }
};

}  // namespace fastbackend::gemm
