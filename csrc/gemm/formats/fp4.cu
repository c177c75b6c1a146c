#include "gemm/formats/fp4.cuh"

namespace fastbackend::gemm {

Format fp4() { return compile_format<Fp4Format>("fp4"); }

}  // namespace fastbackend::gemm
