// Which configs the Hopper kernels can be launched with.
#pragma once

#include <vector>

#include "gemm/config.h"
#include "gemm/operands.h"

namespace fastbackend::gemm {

constexpr int kTailRows = 128;

// Those that some format runs, short ones included.
std::vector<TileShape> all_tiles(const Operands& operands);

// Why no kernel runs this way, or null.
const char* config_problem(const Config& config, const Operands& operands);

// Whether a sound config can fill `OutputBlocks`.
bool holds_output_blocks(const Config& config, const Operands& operands);

// The deepest ring that fits an SM, or that leaves half of one to the kernels before and after. 0 if no kernel runs.
int max_stages(TileShape tile, const Operands& operands, int splits, bool half_sm);

// How many slabs of tokens a stage has, for a tile that some format runs.
int step_slabs(TileShape tile, const Operands& operands);

// Whether each CTA's part of K fits in its ring at once.
bool ring_holds_all(const Config& config, const Operands& operands);

// The stages of a ring that takes the whole SM, if that holds more of the weights and leaves no CTA waiting.
int deepened_stages(const Config& config, const Operands& operands, int m, int sms);

// Of the second launch.
Config tail_config(const Config& config, const Operands& operands);

}  // namespace fastbackend::gemm
