// Which output tiles each cluster computes, and in what order.
#pragma once

#include "gemm/config.h"

namespace fastbackend::gemm {

// Makes one wave of tiles roughly square, which touches the fewest bytes.
constexpr int kBandTokens = 2048;
// From this many steps, a launch can afford to lose its overlap with a neighbour, which is about a microsecond.
constexpr int kLongLaunchSteps = 48;

struct TileOrigin {
  int row, token;
};

// A unit is the group of tiles that a cluster computes at once. Units run through bands of tokens: a band's
// activations stay in L2 while the weights stream past, and the next band starts on the weights that are still there.
struct TileOrder {
  int rows, tokens;  // of a unit
  TileShape tile;
  int member_shift;  // a unit is 1 << member_shift tiles of rows
  int row_units, token_units;
  int band;  // in units
  Divisor by_band_units, by_band, by_last_band;
  int first_row;
  TileOrigin last;

  // Covers the weight rows `part`.
  static TileOrder make(const Config& config, int m, Range part, int band_tokens) {
    const int rows = config.tile.rows * config.token_sharers(), tokens = config.tile.tokens * config.weight_sharers();
    const int token_units = ceil_div(m, tokens);
    const int row_units = ceil_div(part.size(), rows);
    const int band = ceil_div(token_units, ceil_div(token_units, ceil_div(band_tokens, tokens)));
    return {rows,
            tokens,
            config.tile,
            std::countr_zero<unsigned>(config.token_sharers()),
            row_units,
            token_units,
            band,
            Divisor::of(band * row_units),
            Divisor::of(band),
            Divisor::of((token_units - 1) % band + 1),
            part.begin,
            {greater(0, part.end - config.tile.rows), greater(0, m - config.tile.tokens)}};
  }

  FB_ANYWHERE int units() const { return row_units * token_units; }

  // TMA is several times slower outside a tensor than inside, so a tile that would overhang moves back instead.
  // Where tiles then overlap, both write the same bits.
  FB_ANYWHERE TileOrigin origin(int unit, int member) const {
    const int index = by_band_units.divide(unit), within = unit - index * band * row_units;
    const int width = lesser(band, token_units - index * band);
    const int along = (width == band ? by_band : by_last_band).divide(within);
    const int row = first_row + (index & 1 ? row_units - 1 - along : along) * rows;
    const int token = (index * band + within - along * width) * tokens;
    const int across = member >> member_shift, down = member - (across << member_shift);
    return {lesser(row + down * tile.rows, last.row), lesser(token + across * tile.tokens, last.token)};
  }
};

// Loads that the SMs of one GPC make of the same rows at the same time merge on their way to L2. That matters to small
// tiles, and works best if neighbouring CTAs have a square of them.
struct Placement {
  int64_t waves;
  int band_tokens;
  // Launched once the chip is idle, which fills it GPC by GPC. An early launch takes the SMs as they fall free.
  bool in_order;

  // For `n` weight rows, and a K of `k` 16-bit words.
  static Placement of(const Config& config, int m, int n, int k, int sms) {
    const auto [rows, tokens] = config.tile;
    const int64_t token_units = ceil_div(m, tokens * config.weight_sharers());
    const int64_t waves =
        ceil_div<int64_t>(token_units * ceil_div(n, rows * config.token_sharers()), config.clusters_at_once(sms));
    const bool needs_merging = config.cluster() == 1 && token_units > 2 && rows * tokens < 62 * (rows + tokens);
    // A tail must overlap the launch before it.
    const bool in_order = needs_merging && !config.tail_tokens && waves * ceil_div(k, kSlabColumns) >= kLongLaunchSteps;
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
