// RMSNorm with an optional residual add before it, and quantization after. A row stays in its threads' registers.
#include "common/launch.h"
#include "fused/normalize.cuh"
#include "fused/quantize.cuh"

namespace fastbackend::fused {

// `kUse` tells the two norms of one kernel apart, since each needs its own memory.
template <class Element, int kUse, int kThreads, int kVectors>
__device__ inline void normalize_row(const Norm& norm, Row<kThreads> row, Eight (&values)[kVectors],
                                     const uint4 (&weights)[kVectors]) {
  float squares = 0;
#pragma unroll
  for (const Eight& vector : values) squares += vector.sum_of_squares();
  squares = row.reduce(squares, [](float a, float b) { return a + b; });
  const float factor = inverse_rms(squares, norm.x.size[1], norm.settings);
#pragma unroll
  for (int i = 0; i < kVectors; ++i)
    normalize(values[i], factor, Eight::unpack<Element>(weights[i]), norm.settings.weight_offset);
}

template <class Element, int kThreads, int kVectors, bool kQuantizes>
__global__ void __launch_bounds__(kBlockThreads) rms_norm_kernel(const __grid_constant__ Norm norm) {
  const Row<kThreads> row(norm.x);
  const auto start = [&](const Tensor<2>& matrix) {
    return static_cast<Element*>(matrix.data) + row.index * matrix.stride[0];
  };
  const auto load = [&](uint4(&vectors)[kVectors], const void* from) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (row.column(i) < row.length) vectors[i] = static_cast<const uint4*>(from)[row.column(i) / 8];
    }
  };
  Eight values[kVectors];
  const auto store = [&](const Tensor<2>& to, bool streams) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (row.column(i) >= row.length) continue;
      auto* const at = reinterpret_cast<uint4*>(start(to) + row.column(i));
      streams ? __stcs(at, values[i].template packed<Element>()) : void(*at = values[i].template packed<Element>());
    }
  };

  for (int i = 0; row.index == 0 && row.column(i) < row.length; ++i) {
    ptx::prefetch_to_l2(static_cast<const Element*>(norm.weight) + row.column(i));
    if (norm.input_weight) ptx::prefetch_to_l2(static_cast<const Element*>(norm.input_weight) + row.column(i));
  }
  // Many rows release the next kernel only once they are read, or it would take room from those that have yet to start.
  const bool releases_late = norm.x.size[0] > 256;
  releases_late ? ptx::wait_for_previous_kernel() : wait_and_release(norm.x);

  // Every load is issued before the first store, which could alias it.
  uint4 inputs[kVectors] = {}, residuals[kVectors] = {}, weights[kVectors] = {};
  load(inputs, start(norm.x));
  if (norm.residual.data) load(residuals, start(norm.residual));
  load(weights, norm.input_weight ? norm.input_weight : norm.weight);
  if (norm.input_weight) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) values[i] = Eight::unpack<Element>(inputs[i]);
    normalize_row<Element, 0>(norm, row, values, weights);
    load(weights, norm.weight);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) inputs[i] = values[i].template packed<Element>();
  }
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const Eight input = Eight::unpack<Element>(inputs[i]), residual = Eight::unpack<Element>(residuals[i]);
#pragma unroll
    for (int j = 0; j < 8; ++j) values[i].at[j] = input.at[j] + residual.at[j];
  }
  // A large sum would not last in L2 until the next norm, and a new one takes room from the output.
  if (norm.sum.data) store(norm.sum, norm.x.size[0] > 1024 && norm.sum.data != norm.residual.data);
  normalize_row<Element, 1>(norm, row, values, weights);
  if (releases_late) ptx::release_next_kernel();
  if constexpr (kQuantizes) {
    quantize_row(norm.quantized, row, [&](auto use) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) use(row.column(i), values[i]);
    });
  } else {
    store(norm.out, false);
  }
}

struct NormShape {
  int threads, vectors;
};

// Short rows share a thread block, or there would be too few bytes in flight. Only the row's length decides, so that
// its bits do not depend on the batch.
constexpr NormShape kNormShapes[] = {{16, 1},  {32, 2},  {64, 2},  {64, 3},  {128, 2},
                                     {128, 3}, {256, 2}, {256, 3}, {256, 4}, {256, 8}};

template <class Element, int kIndex = 0>
void launch_norm(const Norm& norm, Queue queue) {
  constexpr int kThreads = kNormShapes[kIndex].threads, kVectors = kNormShapes[kIndex].vectors;
  if constexpr (8 * kVectors * kThreads < kMaxHidden) {
    if (norm.x.size[1] > 8 * kVectors * kThreads) return launch_norm<Element, kIndex + 1>(norm, queue);
  }
  const Grid grid = {Row<kThreads>::blocks(norm.x), kBlockThreads};
  norm.quantized.values.data ? launch<rms_norm_kernel<Element, kThreads, kVectors, true>>(grid, norm, queue)
                             : launch<rms_norm_kernel<Element, kThreads, kVectors, false>>(grid, norm, queue);
}

void rms_norm(const Norm& norm, Queue queue) {
  with_element(norm.dtype, [&]<class Element>(Element) { launch_norm<Element>(norm, queue); });
}

}  // namespace fastbackend::fused
