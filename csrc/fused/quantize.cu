// Quantizes activations that no kernel of ours could quantize as it made them.
#include "common/launch.h"
#include "fused/quantize.cuh"

namespace fastbackend::fused {

struct QuantizeParams {
  Tensor<2> x;
  Quantized to;
};

// A row may be of any length, so a second pass reads it again, from L1.
template <class Element>
__global__ void __launch_bounds__(kBlockThreads) quantize_kernel(const __grid_constant__ QuantizeParams params) {
  constexpr int kInFlight = 8;
  const Row<kBlockThreads> row(params.x);
  const Element* start = static_cast<const Element*>(params.x.data) + row.index * params.x.stride[0];

  ptx::release_next_kernel();
  ptx::wait_for_previous_kernel();
  quantize_row(params.to, row, [&](auto use) {
    for (int first = 0; 8 * first * kBlockThreads < row.length; first += kInFlight) {
      uint4 vectors[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (row.column(first + i) < row.length)
          vectors[i] = *reinterpret_cast<const uint4*>(start + row.column(first + i));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (8 * (first + i) * kBlockThreads < row.length)
          use(row.column(first + i), Eight::unpack<Element>(vectors[i]));
      }
    }
  });
}

void quantize(Dtype dtype, const Tensor<2>& x, const Quantized& to, Queue queue) {
  with_element(dtype, [&]<class Element>(Element) {
    launch<quantize_kernel<Element>>({static_cast<int>(x.size[0]), kBlockThreads}, QuantizeParams{x, to}, queue);
  });
}

}  // namespace fastbackend::fused
