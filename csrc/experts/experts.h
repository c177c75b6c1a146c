// A layer of gated experts in three launches: the sort, the product with w13, and the product with w2 and the sum.
// Unsorted tiles do without the first.
#pragma once

#include <span>

#include "common/launch.h"
#include "experts/route.h"
#include "gemm/gemm.h"

namespace fastbackend::experts {

enum class Activation { kSilu, kGeluTanh, kClampedSwiglu };

// One matrix for each expert, each directly below the one before.
struct Stack {
  gemm::Operands operands;  // of one expert
  Tensor<2> rows;           // of all, as in `gemm::Problem`
  gemm::Packing packing;
  gemm::Scale scale;  // of the first expert
  int scale_stride;   // between experts
  const void* bias;   // or null
  int64_t bias_stride;

  bool is_e4m3() const { return scale.data; }
};

struct Layer {
  Dtype dtype;
  Tensor<2> x, out;
  int experts;
  Stack w13, w2;
  Activation activation;
  int k;
  const float* weights;
  const int* ids;
  const int* expert_map;  // or null
  int id_count;           // any id outside [0, id_count) is skipped
  bool weight_input;
  bool constant_weight;
};

struct Launch {
  int rows;
  int ctas;
  bool half_sm;
};

// Both products have the same tiles of tokens.
struct Config {
  int tokens;
  Launch up, down;
};

struct GroupedParams;

struct Kernel {
  gemm::TileShape tile;
  gemm::Footprint footprint;
  int step_slabs;
  bool quantizes;  // its gated output, which any other kernel for e4m3 does at its end
  bool (*takes)(const gemm::Operands&, gemm::TileShape);
  void (*launch)(const GroupedParams&, Grid, Queue);

  int stages(bool half_sm) const;
  // Whether two of its CTAs can share an SM.
  bool fits_twice() const;
};

std::span<const Kernel> kernels();
// Or null.
const Kernel* kernel_for(const gemm::Operands& operands, gemm::TileShape tile);

// For `tokens` that each choose `k` experts.
int64_t workspace_bytes(int tokens, int k, int experts, int hidden, int inner, bool e4m3);

void run(const Layer& layer, const Config& config, void* workspace, Queue queue);

}  // namespace fastbackend::experts
