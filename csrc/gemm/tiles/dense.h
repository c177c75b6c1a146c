// The tiles of one matrix whose M the host knows. The warp roles get them from their format's `tiles`, and ask only
// for `units`, `origin`, `member_shift` and `reads_weights_once`.
#pragma once

#include "gemm/config.h"

namespace fastbackend::gemm {

struct TileOrigin {
  int row, token;
  int token_end;  // of the matrix that the tile belongs to
};

// A unit is the group of tiles that a cluster computes at once. Units run through bands of tokens: a band's
// activations stay in L2 while the weights stream past, and the next band starts on the weights that are still there.
struct DenseTiles {
  int rows, tokens;  // of a unit
  TileShape tile;
  int member_shift;  // a unit is 1 << member_shift tiles of rows
  int row_units, token_units;
  int band;  // in units
  Divisor by_band_units, by_band, by_last_band;
  int first_row;
  TileOrigin last;

  // Covers the weight rows `part`.
  static DenseTiles make(const Config& config, int m, Range part, int band_tokens) {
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
            {greater(0, part.end - config.tile.rows), greater(0, m - config.tile.tokens), m}};
  }

  FB_ANYWHERE int units() const { return row_units * token_units; }
  FB_ANYWHERE bool reads_weights_once() const { return token_units <= 2; }  // or nearly

  // TMA is several times slower outside a tensor than inside, so a tile that would overhang moves back instead.
  // Where tiles then overlap, both write the same bits, which is sound only since all rows are one matrix's.
  FB_ANYWHERE TileOrigin origin(int unit, int member) const {
    const int index = by_band_units.divide(unit), within = unit - index * band * row_units;
    const int width = lesser(band, token_units - index * band);
    const int along = (width == band ? by_band : by_last_band).divide(within);
    const int row = first_row + (index & 1 ? row_units - 1 - along : along) * rows;
    const int token = (index * band + within - along * width) * tokens;
    const int across = member >> member_shift, down = member - (across << member_shift);
    return {lesser(row + down * tile.rows, last.row), lesser(token + across * tile.tokens, last.token), last.token_end};
  }
};

}  // namespace fastbackend::gemm
