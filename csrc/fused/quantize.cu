// Quantizes activations that no kernel of ours could quantize as it made them.
#include "common/launch.h"
#include "fused/quantize.cuh"

namespace fastbackend::fused {

constexpr int kInFlight = 8;

struct QuantizeParams {
  Tensor<2> x;
  Quantized to;
};

// A row may be of any length, so a second pass reads it again, from L1.
template <class Element, int kThreads>
__global__ void __launch_bounds__(kBlockThreads) quantize_kernel(const __grid_constant__ QuantizeParams params) {
  const Row<kThreads> row(params.x);
  const int length = params.x.size[1];
  const Element* start = static_cast<const Element*>(params.x.data) + row.index * params.x.stride[0];

  wait_and_release(params.x);
  quantize_row(params.to, row, [&](auto use) {
    for (int first = 0; 8 * first * kThreads < length; first += kInFlight) {
      uint4 vectors[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (row.column(first + i) < row.length)
          vectors[i] = *reinterpret_cast<const uint4*>(start + row.column(first + i));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (8 * (first + i) * kThreads < length) use(row.column(first + i), Eight::unpack<Element>(vectors[i]));
      }
    }
  });
}

// Short rows share a block if there are enough of them to fill the chip all the same.
template <class Element, int kThreads = 32>
void launch_quantize(const QuantizeParams& params, Queue queue) {
  const int blocks = Row<kThreads>::blocks(params.x);
  if constexpr (kThreads < kBlockThreads) {
    if (params.x.size[1] > 8 * kInFlight * kThreads || blocks < 2 * sm_count(queue.device))
      return launch_quantize<Element, 2 * kThreads>(params, queue);
  }
  launch<quantize_kernel<Element, kThreads>>({blocks, kBlockThreads}, params, queue);
}

void quantize(Dtype dtype, const Tensor<2>& x, const Quantized& to, Queue queue) {
  with_element(dtype, [&]<class Element>(Element) { launch_quantize<Element>({x, to}, queue); });
}

}  // namespace fastbackend::fused
