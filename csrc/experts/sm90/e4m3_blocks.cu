// Tokens have a scale for each block, whatever scales the weight has.
#include "gemm/formats/e4m3_blocks.cuh"

#include "experts/sm90/kernel.cuh"
#include "gemm/formats/e4m3_blocks_wide.cuh"

namespace fastbackend::experts {

std::vector<Kernel> e4m3_blocks() {
  using F = Grouped<gemm::BlockFormat>;
  using Wide = Grouped<gemm::WideBlockFormat>;
  return {compile<F, 64, kUnsortedWidth>(),
          compile<F, 64, 16>(),
          compile<F, 128, 16>(),
          compile<F, 128, 32>(),
          compile<F, 128, 64>(),
          compile<Wide, 256, 64>(),
          compile<Wide, 256, 128>()};
}

}  // namespace fastbackend::experts
