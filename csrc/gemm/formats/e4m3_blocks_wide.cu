#include "gemm/formats/e4m3_blocks_wide.cuh"

namespace fastbackend::gemm {

Format e4m3_blocks_wide() { return compile_format<WideBlockFormat>("e4m3_blocks_wide"); }

}  // namespace fastbackend::gemm
