// What the host hands to the GEMM kernel.
#pragma once

#include "common/launch.h"
#include "gemm/gemm.h"
#include "gemm/tiles/dense.h"

namespace fastbackend::gemm {

// Each activation is g / (1 + 2^(g * (linear + cubic * g^2))).
struct Activation {
  float linear, cubic;
};

struct Params {
  Config config;
  int group_shift;  // a group is 1 << group_shift CTAs
  int barriers;     // offset in shared memory
  EvenParts steps;  // of K, among the splits
  DenseTiles tiles;
  int clusters;
  int m, n;          // n counts weight rows, so it is twice the output's width when gated
  int token_share;   // how many of a tile's tokens each of their sharers loads
  int release_lead;  // how many steps before its last load a CTA lets the next kernel start
  bool fp16;         // rather than bf16: out and bias, and 16-bit operands
  bool gated;
  bool constant_weight;
  bool is_tail;            // follows a launch on the same inputs, which released it only once they were ready
  bool reduces;            // the epilogue is `reduce_tile`, and each cluster has one unit
  bool stages_whole_tile;  // in shared memory, so that the epilogue need not wait for one chunk before the next
  bool aligned_out;        // rows of out are whole, aligned 16-byte vectors
  bool cancels;            // on Blackwell: a cluster goes on to units whose own clusters have not started
  void* out;
  int64_t out_stride;
  const void* bias;
  const float* out_scale;  // if not null, out is e4m3
  CUtensorMap x_map, weight_map, out_map;
  CUtensorMap short_out_map;  // for the last 8 tokens of a short tile
  Scale x_scale, weight_scale;
  Activation activation;
  OutputBlocks out_blocks;
  Packing packing;
  CUtensorMap header_map;
};

template <class Element>
void launch_sm100(const Params& params, Queue queue);

}  // namespace fastbackend::gemm
