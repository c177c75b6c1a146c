// Predicts how long the Hopper GEMM takes with each config.
#pragma once

#include <vector>

#include "gemm/config.h"

namespace fastbackend::gemm {

// The sizes of a 16-bit product. An e4m3 one moves as many bytes, and takes as long, as one with half of its K.
struct Sizes {
  int m, n, k;
  int sms;
};

// Short ones included.
std::vector<TileShape> all_tiles();

// The configs worth trying, the likeliest first.
std::vector<Config> ranked_configs(Sizes sizes);

// The deepest ring that fits an SM, or that leaves half of one to the kernels before and after.
int max_stages(TileShape tile, int splits, bool half_sm);

// The stages of a ring that takes the whole SM, if that holds more of the weights and leaves no CTA waiting.
int deepened_stages(const Config& config, Sizes sizes);

}  // namespace fastbackend::gemm
