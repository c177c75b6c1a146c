// The small kernels between a decoder layer's GEMMs.
#pragma once

#include "common/math.h"
#include "common/tensor.h"

namespace fastbackend::fused {

struct CacheWrite {
  Dtype dtype;
  Tensor<3> k, v;
  Tensor<4> k_cache, v_cache;
  const int64_t* slots;
  int64_t slot_count;
  CacheScales scales;
};

// An RMSNorm multiplies by its weight plus the offset.
struct NormSettings {
  float eps;
  float weight_offset;
};

// The threads of one warp normalize a head.
constexpr int kMaxNormalizedHead = 512;

// A row of the table holds R/2 cosines, then the sines. Of the first R channels, i is paired with i + R/2.
struct Rope {
  Tensor<3> q;
  Tensor<2> positions;       // int64
  const int* position_rows;  // for each frequency, or null for the first row
  Tensor<2> cos_sin;
  bool fp32_table;
  const void *q_weight, *k_weight;  // of an RMSNorm over each head, before the rotation, or null
  bool normalizes_v;                // with no weight
  NormSettings norm;

  FB_ANYWHERE bool normalizes() const { return q_weight || k_weight || normalizes_v; }
};

void write_kv(const CacheWrite& write, Queue queue);
void rope_write_kv(const CacheWrite& write, const Rope& rope, Queue queue);

// One scale that is read, or scales that are chosen and written: for each row, or for each kScaleBlock of a row.
enum class Scaling { kGiven, kRow, kBlock };

struct Quantized {
  Tensor<2> values;  // e4m3
  Scaling scaling;
  float* scales;
  int64_t scale_strides[2];
};

void quantize(Dtype dtype, const Tensor<2>& x, const Quantized& to, Queue queue);

constexpr int kMaxHidden = 16384;

struct Norm {
  Dtype dtype;
  Tensor<2> x, out;
  Tensor<2> residual, sum;  // both null, or sum = x + residual is what gets normalized
  const void* weight;
  const void* input_weight;  // or null. With one, x first gets an RMSNorm of its own
  NormSettings settings;
  Quantized quantized;  // takes the place of `out` if it has values
};

void rms_norm(const Norm& norm, Queue queue);

}  // namespace fastbackend::fused
