#include "gemm/formats/int4_zeros.cuh"

#include "experts/sm90/kernel.cuh"

namespace fastbackend::experts {

std::vector<Kernel> int4_zeros() { return compile_decoded<gemm::Int4ZerosFormat>(); }

}  // namespace fastbackend::experts
