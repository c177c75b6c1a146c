// 4-bit integers with a zero point beside each scale.
#pragma once

#include "gemm/formats/int4.cuh"

namespace fastbackend::gemm {

template <class Element, int kSpan>
using ZerosCode = Int4Code<Element, Operands::kInt4Zeros, kSpan>;

struct Int4ZerosFormat : NibbleFormat<ZerosCode, Operands::kInt4Zeros, 32, 128> {};

}  // namespace fastbackend::gemm
