// Rough nanoseconds of the Hopper kernel's parts. They decide only how finely tiles are cut, and whether sharing pays.
//
// They are fitted to 600 of the sweep's batches, each timed at several cuts. One set serves both kinds of cache and
// both cards, since knowing either made the choices no better.
#pragma once

#include "attention/work.h"

namespace fastbackend::attention {

struct Costs {
  float step;         // of an SM that has the memory bus to itself
  float memory_step;  // that the whole bus takes for a step's keys and values
  float item;
  float stored_row;  // of a piece's result
  int rows_in_pass;  // that a warpgroup merges
  int warpgroups;    // on the chip

  static Costs of(TileShape shape, int head_size, int workers) {
    const int channels = padded_head_size(head_size);
    const bool narrow = shape.rows == 64;
    return {.step = channels == 64                       ? 750.0f
                    : narrow                             ? 560.0f
                    : channels == 256 || head_size <= 96 ? 1200.0f
                                                         : 1400.0f,
            .memory_step = 4 * head_size * shape.keys / 3400.0f,
            .item = narrow ? 1700.0f : 2200.0f,
            .stored_row = 0.26f * channels,
            .rows_in_pass = 512 / channels,
            .warpgroups = workers * shape.rows / 64};
  }

  FB_ANYWHERE float item_time(int steps, int stored_rows) const {
    return item + steps * step + stored_rows * stored_row;
  }

  // Merging is all latency, so what counts is the rounds of loads that merge.cuh makes.
  FB_ANYWHERE float merge_by_last_time(int rows, int pieces) const {
    return 150 + ceil_div(rows, rows_in_pass) * (200 + 730 * ceil_div(pieces, 16));
  }

  FB_ANYWHERE float merge_at_end_time(int rows, int pieces) const {
    constexpr float kMeeting = 1200;
    const int passes = ceil_div(rows, rows_in_pass * warpgroups);
    if (passes <= 1) return kMeeting + 200 + 600 * ceil_div(pieces, 16);
    return kMeeting + ceil_div(passes, 4) * (350 + 900 * ceil_div(pieces, 5));
  }
};

}  // namespace fastbackend::attention
