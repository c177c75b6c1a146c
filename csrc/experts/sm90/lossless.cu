#include "gemm/formats/lossless.cuh"

#include "experts/sm90/kernel.cuh"

namespace fastbackend::experts {

std::vector<Kernel> lossless() { return compile_decoded<gemm::LosslessFormat>(); }

}  // namespace fastbackend::experts
