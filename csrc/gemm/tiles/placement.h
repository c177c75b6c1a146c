// How a launch's tiles fall on the chip.
#pragma once

#include "gemm/config.h"

namespace fastbackend::gemm {

// Makes one wave of tiles roughly square, which touches the fewest bytes.
constexpr int kBandTokens = 2048;
// From this many steps, a launch can afford to lose its overlap with a neighbour, which is about a microsecond.
constexpr int kLongLaunchSteps = 48;

// Loads that the SMs of one GPC make of the same rows at the same time merge on their way to L2. That matters to small
// tiles, and works best if neighbouring CTAs have a square of them.
struct Placement {
  int64_t waves;
  int band_tokens;
  // Launched once the chip is idle, which fills it GPC by GPC. An early launch takes the SMs as they fall free.
  bool in_order;

  // For `n` weight rows.
  static Placement of(const Config& config, int m, int n, int steps, int sms) {
    const auto [rows, tokens] = config.tile;
    const int64_t token_units = ceil_div(m, tokens * config.weight_sharers());
    const int64_t waves =
        ceil_div<int64_t>(token_units * ceil_div(n, rows * config.token_sharers()), config.clusters_at_once(sms));
    const bool needs_merging = config.cluster() == 1 && token_units > 2 && rows * tokens < 62 * (rows + tokens);
    // A tail must overlap the launch before it.
    const bool in_order = needs_merging && !config.tail_tokens && waves * steps >= kLongLaunchSteps;
    const bool pairs_share_weights = config.multicast == kSharesWeights && config.splits == 1;
    return {waves, waves > 1 ? kBandTokens : in_order ? 512 : pairs_share_weights ? 256 : kBandTokens, in_order};
  }
};

// The weight rows that waves with work for every cluster cover.
inline int rows_in_full_waves(const Config& config, int m, int n, int sms) {
  const int rows = config.tile.rows * config.token_sharers(), clusters = config.clusters_at_once(sms);
  const int64_t token_units = ceil_div(m, config.tile.tokens * config.weight_sharers());
  return lesser<int64_t>(n, ceil_div(n, rows) * token_units / clusters * clusters / token_units * rows);
}

}  // namespace fastbackend::gemm
