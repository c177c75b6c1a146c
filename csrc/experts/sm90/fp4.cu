#include "gemm/formats/fp4.cuh"

#include "experts/sm90/kernel.cuh"

namespace fastbackend::experts {

std::vector<Kernel> fp4() { return compile_decoded<gemm::Fp4Format>(); }

}  // namespace fastbackend::experts
