#include "gemm/formats/lossless.cuh"

namespace fastbackend::gemm {

Format lossless() { return compile_format<LosslessFormat>("lossless"); }

}  // namespace fastbackend::gemm
