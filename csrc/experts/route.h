// Chooses each token's experts.
#pragma once

#include "common/tensor.h"

namespace fastbackend::experts {

constexpr int kMaxExperts = 1024;
// A warp has a lane for each.
constexpr int kMaxChosen = 32, kMaxGroups = 32;

struct Routing {
  Dtype dtype, bias_dtype;
  Tensor<2> logits;
  const void* bias;  // or null. It changes which experts are chosen, and not their weights
  int k;
  int groups, top_groups;
  bool sigmoid;  // rather than softmax
  bool renormalize;
  float scale;
  float* weights;
  int* ids;
};

void route(const Routing& routing, Queue queue);

}  // namespace fastbackend::experts
