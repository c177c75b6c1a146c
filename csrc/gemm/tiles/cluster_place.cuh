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
};

}  // namespace fastbackend::gemm
