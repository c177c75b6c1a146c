#include "gemm/formats/e4m3_blocks.cuh"

namespace fastbackend::gemm {

Format e4m3_blocks() { return compile_format<BlockFormat>("e4m3_blocks"); }

}  // namespace fastbackend::gemm
