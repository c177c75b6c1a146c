// What one CTA is to its cluster.
#pragma once

#include "gemm/params.h"
#include "ptx/grid.cuh"

namespace fastbackend::gemm {

struct ClusterPlace {
  int cluster = ptx::cluster_index();
  int member;  // of its group
  int split;
  Range steps;

  __device__ explicit ClusterPlace(const Params& params) {
    member = ptx::rank_in_cluster() & ((1 << params.group_shift) - 1);
    split = ptx::rank_in_cluster() >> params.group_shift;
    steps = params.steps.part(split);
  }

  // A bit for each CTA of the cluster that has this one's weights, if they multicast them, or its tokens.
  __device__ int weight_sharers(const Params& params) const {
    const int height = params.config.token_sharers();
    return (1 + (1 << height)) << (member & (height - 1)) << (split << params.group_shift);
  }
  __device__ int token_sharers(const Params& params) const {
    const int height = params.config.token_sharers();
    return ((1 << height) - 1) << (member & -height) << (split << params.group_shift);
  }
};

}  // namespace fastbackend::gemm
