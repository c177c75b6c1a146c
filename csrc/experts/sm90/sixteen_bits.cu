#include "gemm/formats/sixteen_bits.cuh"

#include "experts/sm90/kernel.cuh"

namespace fastbackend::experts {

// Experts have unequal numbers of tokens, so a tile's MMAs are only as wide as its own tokens need.
struct SixteenBits : Grouped<gemm::SixteenBitFormat> {
  template <int kRows, int kTokens, int kWidth = kTokens>
  __device__ __forceinline__ static void multiply(const gemm::Params& params, float (&sums)[kTokens / 2],
                                                  const gemm::Run& run, gemm::TileOrigin origin, Ring& ring, int warp) {
    constexpr int kNarrower = kWidth - (kWidth > 128 ? 16 : 32);
    if constexpr (kNarrower >= 32 && kTokens >= 128) {
      if (origin.token_end - origin.token <= kNarrower) {
        return multiply<kRows, kTokens, kNarrower>(params, sums, run, origin, ring, warp);
      }
    }
    params.fp16 ? gemm::multiply_width<Fp16, kRows, kTokens, kWidth, false>(sums, run, ring, warp)
                : gemm::multiply_width<Bf16, kRows, kTokens, kWidth, false>(sums, run, ring, warp);
#pragma unroll
    for (int i = kWidth / 2; i < kTokens / 2; ++i) sums[i] = 0;
  }
};

std::vector<Kernel> sixteen_bits() {
  using F = SixteenBits;
  return {compile<F, 64, kUnsortedWidth>(), compile<F, 64, 16>(),   compile<F, 128, 32>(), compile<F, 128, 64>(),
          compile<F, 128, 128>(),           compile<F, 256, 128>(), compile<F, 128, 256>()};
}

}  // namespace fastbackend::experts
