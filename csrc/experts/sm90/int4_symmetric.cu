#include "gemm/formats/int4_symmetric.cuh"

#include "experts/sm90/kernel.cuh"

namespace fastbackend::experts {

std::vector<Kernel> int4_symmetric() { return compile_decoded<gemm::Int4Format>(); }

}  // namespace fastbackend::experts
