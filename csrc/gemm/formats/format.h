// A format is one family of Hopper kernels: how a stage of weights is loaded, and how it becomes sums.
// docs/architecture.md says how to add one.
#pragma once

#include <algorithm>
#include <span>

#include "gemm/params.h"

namespace fastbackend::gemm {

struct Format {
  const char* name;
  std::span<const TileShape> tiles;  // one kernel each
  bool runs_short;
  int (*step_slabs)(TileShape);
  bool (*takes)(const Operands&, TileShape);
  bool (*holds_blocks)(TileShape);  // whether the epilogue can fill `OutputBlocks`
  Footprint (*footprint)(TileShape);
  CUtensorMap (*weight_map)(const Problem&, int box_rows, int step_slabs);
  void (*launch)(const Params&, Queue);

  bool runs(const Operands& operands, TileShape tile) const {
    const TileShape room = tile.of_kernel();
    return (runs_short || room == tile) && std::ranges::count(tiles, room) > 0 && takes(operands, room);
  }
};

std::span<const Format> formats();

// The first that runs this tile, or null.
inline const Format* format_for(const Operands& operands, TileShape tile) {
  const auto found = std::ranges::find_if(formats(), [&](const Format& format) { return format.runs(operands, tile); });
  return found == formats().end() ? nullptr : &*found;
}

// For a weight that is an ordinary matrix.
CUtensorMap slab_weight_map(const Problem& problem, int box_rows, int step_slabs = 1);
// For a packed one.
CUtensorMap unit_weight_map(const Problem& problem, int box_rows, int step_slabs);

}  // namespace fastbackend::gemm
