#include "gemm/formats/int4_zeros.cuh"

namespace fastbackend::gemm {

Format int4_zeros() { return compile_format<Int4ZerosFormat>("int4_zeros"); }

}  // namespace fastbackend::gemm
