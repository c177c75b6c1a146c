// The tiles of a stack of matrices, one for each expert, whose tokens only the GPU has counted. Tokens lie in the order
// of their experts, with no padding.
#pragma once

#include "gemm/tiles/dense.h"

namespace fastbackend::gemm {

// Some of one expert's tokens, which stay in L2 while its weights stream past. A table has an entry for each tile of
// tokens, which describes the tile's whole band. Entries past the last tile have no tokens.
struct Band {
  static constexpr int kTiles = 8;

  int expert, first_tile;
  int first_token, tokens;
};

struct GroupedTile {
  int expert;
  TileOrigin origin;  // its row counts from the expert's first, and its tokens end with the tile's own

  FB_ANYWHERE int tokens() const { return origin.token_end - origin.token; }
};

// A unit is one tile. No tile moves back, so one may read rows of the next expert, and must not store their sums.
struct GroupedTiles {
  static constexpr int member_shift = 0;

  const Band* bands;
  int entries;
  int row_tiles;
  Divisor by_row_tiles;
  bool few_tokens;  // for an average expert

  // Enough for any routing.
  static int entries_for(int tokens, int experts, int tile_tokens) {
    return (tokens + int64_t{lesser(tokens, experts)} * (tile_tokens - 1)) / tile_tokens;
  }

  // Writes the entries of an expert, given as one band of any length.
  FB_ANYWHERE static void describe(Band* bands, Band all, int tile_tokens) {
    for (int tile = 0; tile * tile_tokens < all.tokens; ++tile) {
      const int first = tile - tile % Band::kTiles, skipped = first * tile_tokens;
      bands[all.first_tile + tile] = {all.expert, all.first_tile + first, all.first_token + skipped,
                                      lesser(all.tokens - skipped, Band::kTiles * tile_tokens)};
    }
  }

  FB_ANYWHERE bool reads_weights_once() const { return few_tokens; }
  FB_ANYWHERE int entry_of(int unit) const { return by_row_tiles.divide(unit); }

  // Neighbouring units share their weights. A band is cut evenly, at multiples of `grain`, which divides a tile.
  FB_ANYWHERE GroupedTile tile_of(int unit, Band band, TileShape tile, int grain) const {
    const uint32_t width = ceil_div(band.tokens, tile.tokens), within = unit - band.first_tile * row_tiles;
    if (width == 1) return {band.expert, {int(within) * tile.rows, band.first_token, band.first_token + band.tokens}};
    const uint32_t along = within / width, place = within - along * width;
    // The parts turn by the golden ratio, or a CTA that takes every 132nd unit could get only the longer ones.
    const uint32_t part = place + (uint64_t{(unit - place) * 0x9e3779b9} * width >> 32);
    const Range grains = EvenParts::of(ceil_div(band.tokens, grain), width).part(part < width ? part : part - width);
    return {band.expert,
            {int(along) * tile.rows, band.first_token + grains.begin * grain,
             band.first_token + lesser(grains.end * grain, band.tokens)}};
  }
};

}  // namespace fastbackend::gemm
