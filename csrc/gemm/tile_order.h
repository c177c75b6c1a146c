// Which output tiles each cluster computes, and in what order.
#pragma once

#include "gemm/config.h"

namespace fastbackend::gemm {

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

// The weight rows that waves with work for every cluster cover.
inline int rows_in_full_waves(const Config& config, int m, int n, int sms) {
  const int rows = config.tile.rows * config.token_sharers(), clusters = config.clusters_at_once(sms);
  const int64_t token_units = ceil_div(m, config.tile.tokens * config.weight_sharers());
  return lesser<int64_t>(n, ceil_div(n, rows) * token_units / clusters * clusters / token_units * rows);
}

}  // namespace fastbackend::gemm
