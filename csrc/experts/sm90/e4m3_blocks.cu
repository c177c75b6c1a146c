// Tokens have a scale for each block, whatever scales the weight has.
#include "gemm/formats/e4m3_blocks.cuh"

#include "experts/sm90/kernel.cuh"
#include "gemm/formats/e4m3_blocks_wide.cuh"

namespace fastbackend::experts {

// The wide tiles for a weight with a scale for each row. Those apply once a tile is summed.
struct WideRows : Grouped<gemm::WideBlockFormat> {
  static bool takes(const gemm::Operands& operands, TileShape) {
    return operands.kind == gemm::Operands::kE4m3TokenBlocks && operands.n % 64 == 0;
  }

  template <int kRows, int kTokens>
  __device__ __forceinline__ static void multiply(const gemm::Params& params, float (&sums)[kRows / 2],
                                                  const gemm::Run& run, gemm::TileOrigin origin, Ring& ring, int warp) {
    WideBlockFormat::multiply<kRows, kTokens, false>(params, sums, run, origin, ring, warp);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      // In every 16 rows of a gated tile, eight of gate come before the same eight of up.
      const int first = origin.row + i / 4 * 16, half = i / 2 % 2, own = 2 * (ptx::lane() % 4) + i % 2;
      const int row = (params.gated ? first / 2 + half * (params.n / 2) : first + 8 * half) + own;
      const float scale = __ldcg(params.weight_scale.at(lesser(row, params.n - 1), 0));
      sums[i / 2 * 4 + i % 2] *= scale, sums[i / 2 * 4 + 2 + i % 2] *= scale;
    }
  }
};

std::vector<Kernel> e4m3_blocks() {
  using F = Grouped<gemm::BlockFormat>;
  using Wide = Grouped<gemm::WideBlockFormat>;
  return {compile<F, 64, kUnsortedWidth>(),
          compile<F, 64, 16>(),
          compile<F, 128, 16>(),
          compile<F, 128, 32>(),
          compile<F, 128, 64>(),
          compile<Wide, 256, 64>(),
          compile<Wide, 256, 128>(),
          compile<WideRows, 256, 64>(),
          compile<WideRows, 256, 128>()};
}

}  // namespace fastbackend::experts
