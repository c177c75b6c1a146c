// Written by scripts/gemm_cost/fit.py.
#pragma once

#include "gemm/cost.h"

namespace fastbackend::gemm {

// clang-format off
constexpr CostModel kFitted = {
    .per_sum = 0.0232,
    .round_trip = 1250,
    .per_l2_row = 0.0136,
    .per_own_row = 1.08,
    .idle_speed_up = 0.168,
    .large_group = 0.997,
    .weights_of_two = 0.773,
    .tokens_of_square = 0.852,
    .tokens_of_four = 0.711,
    .split_traffic = 1.23,
    .straddling = 1.16,
    .weights_in_order = 0.216,
    .tokens_in_order = 0.352,
    .weights_by_chance = 0.104,
    .tokens_by_chance = 0.165,
    .store = 0.0666,
    .reduce = 0.189,
    .start = 1.74,
    .overlapped_start = 1.38,
    .tail_start = 3.33,
    .in_order = 0.916,
    .group_meets = 0.14,
    .wide_cluster = 1.71,
    .per_wave = 0.295,
    .bytes_per_us = 3.13e+06,
    .idle_sms = 0.175,
    .read_again = 0.124,
    .doubled_up = 1.01,
    .paces = {
        {0.913, 97.2, 0.00239, 1.1},
        {0.898, 44.7, 0.00977, 1.08},
        {0.924, 59.9, 0.0149, 1.02},
        {1.01, 73.4, 0.0238, 0.866},
        {1.64, 123, 0.0311, 1.07},
    },
};
// clang-format on

}  // namespace fastbackend::gemm
