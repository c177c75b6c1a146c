// 4-bit integers whose zero point is 8.
#pragma once

#include "gemm/formats/int4.cuh"

namespace fastbackend::gemm {

template <class Element, int kSpan>
using SymmetricCode = Int4Code<Element, Operands::kInt4, kSpan>;

struct Int4Format : NibbleFormat<SymmetricCode, Operands::kInt4, 32, 128> {};

}  // namespace fastbackend::gemm
