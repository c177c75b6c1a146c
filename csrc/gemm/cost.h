// Predicts how long the Hopper GEMM takes with each config.
#pragma once

#include <optional>
#include <vector>

#include "gemm/config.h"
#include "gemm/operands.h"

namespace fastbackend::gemm {

// What differs between formats.
struct Pace {
  double multiply = 1;  // a factor on the MMAs
  // Nanoseconds of a warpgroup's step that nothing overlaps: fixed, and for each of its sums.
  double per_step = 60;
  double per_own_sum = 0.015;
  double epilogue = 1;  // a factor
  // Nanoseconds that a warpgroup takes to decode a slab of packed weights: of the SM's issue slots, and from end to
  // end.
  double decode = 60;
  double own_decode = 100;
};

// scripts/gemm_cost/fit.py starts from the values here, and writes those that are used to fitted.h.
struct CostModel {
  // Nanoseconds of one slab.
  double per_sum = 0.0211;      // the MMAs, for each element of the tile
  double round_trip = 1360;     // of a stage, from empty to empty
  double per_shared_row = 0.5;  // that TMA writes to shared memory, or a warpgroup reads
  double per_l2_row = 0.0153;   // for all SMs together
  double per_own_row = 1;       // for one SM alone
  // The chip runs at its power limit, so the MMAs take this much less if no other SM is at work.
  double idle_speed_up = 0.107;
  // A factor on the MMAs of a group of four or more, which stalls as one.
  double large_group = 1.05;
  // The share of an operand's rows that reach L2 despite multicast. Two CTAs that share only their tokens gain nothing.
  double weights_of_two = 0.699;
  double tokens_of_square = 0.868;
  double tokens_of_four = 0.463;
  // Factors on that traffic: with split K, and where a step's 128 bytes straddle two lines.
  double split_traffic = 1.15;
  double straddling = 1;
  // It falls with this power of the number of clusters in a GPC that read the same rows.
  double weights_in_order = 0.354;
  double tokens_in_order = 0.33;
  double weights_by_chance = 0.217;
  double tokens_by_chance = 0.271;
  // Nanoseconds of the epilogue for each element of the tile.
  double store = 0.0556;
  double reduce = 0.2;
  // Microseconds of a launch.
  double start = 0.971;
  double overlapped_start = 0.429;
  double tail_start = 8.75;
  double in_order = 0.441;
  double group_meets = 0.422;
  double wide_cluster = 1;
  double per_wave = 0.182;
  // Memory, and how much longer it takes if no SM is loading, and if several clusters read each weight.
  double bytes_per_us = 3.61e6;
  double idle_sms = 0.646;
  double read_again = 0.358;
  // CTAs that take half of an SM, outside clusters, sometimes land on the same one.
  double doubled_up = 1.065;

  Pace paces[12];  // in the order of `formats`
};

struct Sizes {
  Operands operands;
  int m, sms;
};

// Microseconds.
double estimate(const CostModel& model, const Config& config, const Sizes& sizes);

// The configs worth trying, the likeliest first.
std::vector<Config> ranked_configs(const Sizes& sizes);

// The first of those. A server waits for this at each new size.
Config likeliest_config(const Sizes& sizes);

// The likeliest that fills `OutputBlocks`, unless another config and then a launch of `quantize` would be sooner.
std::optional<Config> config_for_output_blocks(const Sizes& sizes);

}  // namespace fastbackend::gemm
