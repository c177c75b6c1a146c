#include "gemm/formats/int4_symmetric.cuh"

namespace fastbackend::gemm {

Format int4_symmetric() { return compile_format<Int4Format>("int4_symmetric"); }

}  // namespace fastbackend::gemm
