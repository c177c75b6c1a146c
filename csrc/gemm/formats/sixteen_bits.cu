#include "gemm/formats/sixteen_bits.cuh"

namespace fastbackend::gemm {

Format sixteen_bits() { return compile_format<SixteenBitFormat>("sixteen_bits"); }

}  // namespace fastbackend::gemm
