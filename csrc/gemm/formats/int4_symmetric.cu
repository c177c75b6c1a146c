// 4-bit integers whose zero point is 8.
#include "gemm/formats/int4.cuh"

namespace fastbackend::gemm {

template <class Element, int kSpan>
using SymmetricCode = Int4Code<Element, Operands::kInt4, kSpan>;

struct Int4Format : NibbleFormat<SymmetricCode, Operands::kInt4, 32, 128> {};

Format int4_symmetric() { return compile_format<Int4Format>("int4_symmetric"); }

}  // namespace fastbackend::gemm
