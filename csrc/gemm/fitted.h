// Written by scripts/gemm_cost/fit.py.
#pragma once

#include "gemm/cost.h"

namespace fastbackend::gemm {

// clang-format off
constexpr CostModel kFitted = {
    .per_sum = 0.023,
    .round_trip = 1170,
    .per_shared_row = 0.437,
    .per_l2_row = 0.013,
    .per_own_row = 0.741,
    .idle_speed_up = 0.311,
    .large_group = 1.01,
    .weights_of_two = 0.718,
    .tokens_of_square = 0.839,
    .tokens_of_four = 0.597,
    .split_traffic = 1.2,
    .straddling = 1.3,
    .weights_in_order = 0.242,
    .tokens_in_order = 0.232,
    .weights_by_chance = 0.124,
    .tokens_by_chance = 0.155,
    .store = 0.0677,
    .reduce = 0.199,
    .start = 1.88,
    .overlapped_start = 1.54,
    .tail_start = 3,
    .in_order = 0.401,
    .group_meets = 0.19,
    .wide_cluster = 0.781,
    .per_wave = 0.25,
    .bytes_per_us = 3.22e+06,
    .idle_sms = 0.179,
    .read_again = 0.151,
    .doubled_up = 1.01,
    .paces = {
        {0.903, 100, 0.00219, 0.967},
        {0.879, 47.6, 0.00931, 0.982},
        {0.89, 59.9, 0.0149, 1},
        {0.986, 26.7, 0.0262, 0.956},
        {1.69, 133, 0.0313, 1.35},
    },
};
// clang-format on

}  // namespace fastbackend::gemm
