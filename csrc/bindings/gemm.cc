#include "gemm/gemm.h"

#include "bindings/arguments.h"
#include "gemm/launches.h"

namespace fastbackend::bindings {
namespace {

// Checks all that products of any format share. `weight` has `n` rows, however it is stored.
gemm::Problem check_product(const Argument& x, const Argument& weight, int64_t n, Optional<TensorView> bias_in,
                            int gate, bool constant_weight, const Argument& out) {
  const bool gated = gate != 0;
  require(!gated || n % 16 == 0, "weight must hold as many rows of gate as of up, a multiple of 8 each, got ", n,
          " in all");
  out.beside(x).shaped({x.size(0), gated ? n / 2 : n}, "[M, N]").dense_rows().writable();
  const void* bias = nullptr;
  if (bias_in) {
    require(!gated, "bias must be None for a gated GEMM");
    bias = Argument("bias", *bias_in).like(out).shaped({n}, "[N]").dense_rows().data();
  }
  out.apart_from(x).apart_from(weight).apart_from("bias", bias_in);
  const gemm::Operands operands = {gemm::Operands::kSixteenBits, static_cast<int>(n), static_cast<int>(x.size(1))};
  return {operands,      out.element(), x.view<2>(),      weight.view<2>(),
          out.view<2>(), bias,          gemm::Gate{gate}, constant_weight};
}

// For a weight that is a matrix like x.
gemm::Problem check_problem(const Argument& x, const Argument& weight, Optional<TensorView> bias, int gate,
                            bool constant_weight, const Argument& out) {
  const int vector = 128 / x.shaped({kAnySize, kAnySize}, "[M, K]").dtype().bits;
  require(x.size(1) > 0 && x.size(1) % vector == 0, "x must have a K that is a positive multiple of ", vector, ", got ",
          x.size(1));
  x.aligned_rows();
  weight.like(x).shaped({kAnySize, x.size(1)}, "[N, K]").aligned_rows();
  return check_product(x, weight, weight.size(0), bias, gate, constant_weight, out);
}

bool check_and_run(const gemm::Problem& problem, const gemm::Config& config, const Argument& x) {
  if (const char* reason = gemm::config_problem(config, problem.operands)) refuse("config: ", reason);
  require(!problem.out_blocks.scales || gemm::holds_output_blocks(config, problem.operands),
          "config: this kernel cannot give its output scales of its own");
  if (!x.on_gpu() || x.size(0) == 0 || problem.weight.size[0] == 0) return false;
  gemm::run(problem, config, OnDeviceOf(x).queue());
  return true;
}

bool run_gemm(TensorView x_in, TensorView weight, Optional<TensorView> bias, int gate, bool constant_weight,
              TensorView out_in, int rows, int tokens, int splits, int multicast, int stages, int tail) {
  const Argument x("x", x_in), out("out", out_in);
  x.floating();
  return check_and_run(check_problem(x, {"weight", weight}, bias, gate, constant_weight, out.like(x)),
                       {{rows, tokens}, splits, multicast, stages, tail}, x);
}

// The five numbers after the tensors are a `PackedWeight`'s layout.
bool run_packed_gemm(TensorView x_in, TensorView data_in, TensorView extra_in, int kind_in, int64_t n, int64_t k,
                     int span, int fp16, Optional<TensorView> bias, int gate, bool constant_weight, TensorView out_in,
                     int rows, int tokens, int splits, int multicast, int stages, int tail) {
  const Argument x("x", x_in), data("weight", data_in), extra("weight's extra", extra_in), out("out", out_in);
  const auto kind = gemm::Operands::Kind(kind_in);
  const auto granules = gemm::Granules::of(kind, span);
  const bool lossless = kind == gemm::Operands::kLossless;
  require(granules.bytes > 0 && n > 0 && n <= kMaxSize && k > 0 && k <= kMaxSize && k % 8 == 0 && !(lossless && fp16),
          "weight must have a layout that a pack function made");
  if (x.on_gpu() || x.dtype() != kFp32) x.of_type({fp16 ? kFp16 : kBf16});
  x.shaped({kAnySize, k}, "[M, K]").aligned_rows();
  const int64_t units = ceil_div<int64_t>(n, gemm::kUnitRows),
                unit_bytes = granules.unit_bytes(ceil_div<int64_t>(k, kSlabColumns));
  data.of_type({kUint8}).beside(x).shaped({units, unit_bytes}, "[units, bytes]").aligned_rows();
  require(units == 1 || data_in.stride(0) == unit_bytes, "weight must be contiguous");
  extra.like(data).shaped({lossless ? kAnySize : 4 * gemm::kUnitRows * units}, "[bytes]").aligned_rows();
  require(!x.on_gpu() || chip_of(x.device()) != Chip::kBlackwell, "weight must not be packed on a Blackwell GPU");

  gemm::Problem problem = check_product(x, data, n, bias, gate, constant_weight, out.like(x));
  out.apart_from(extra);
  problem.operands.kind = kind;
  problem.packing = {granules, span, extra.data(), static_cast<uint32_t>(extra.size(0))};
  return check_and_run(problem, {{rows, tokens}, splits, multicast, stages, tail}, x);
}

// One factor, one for each row of `operand`, or one for each block of 1 << `block_shift` rows by kScaleBlock.
gemm::Scale check_scale(const char* name, TensorView tensor, const Argument& operand, int block_shift) {
  const Argument scale(name, tensor);
  const float* data = scale.beside(operand).of_type({kFp32}).data<float>();
  if (scale.elements() == 1) return {data};
  const int64_t rows = operand.size(0), row_blocks = ceil_div(rows, int64_t{1} << block_shift);
  const int64_t blocks = ceil_div<int64_t>(operand.size(1), kScaleBlock);
  const bool by_row = scale.elements() == rows && (scale.rank() == 1 || scale.rank() == 2) && scale.size(0) == rows;
  require(by_row || (scale.rank() == 2 && scale.size(0) == row_blocks && scale.size(1) == blocks), name,
          " must have one element, or the shape [", rows, "], [", rows, ", 1] or [", row_blocks, ", ", blocks, "]");
  const int64_t row_stride = scale.size(0) > 1 ? tensor.stride(0) : 0,
                block_stride = by_row || blocks == 1 ? 0 : tensor.stride(1);
  require(scale.size(0) * row_stride + blocks * block_stride <= kMaxSize, name, " must span at most 2^30 elements");
  return {data, by_row ? 0 : block_shift, static_cast<int>(row_stride), static_cast<int>(block_stride)};
}

gemm::OutputBlocks check_output_blocks(const Argument& scales, const Argument& out) {
  scales.beside(out).of_type({kFp32}).shaped({out.size(0), ceil_div<int64_t>(out.size(1), kScaleBlock)},
                                             "[M, N / 128]");
  const auto [data, size, stride] = scales.writable().view<2>();
  require(size[0] * stride[0] + size[1] * stride[1] <= kMaxSize, "out_scale must span at most 2^30 elements");
  return {static_cast<float*>(data), static_cast<int>(stride[0]), static_cast<int>(stride[1])};
}

// With `out_block`, `out_scale` is written rather than read.
bool run_scaled_gemm(TensorView x_in, TensorView weight_in, TensorView x_scale, TensorView weight_scale,
                     Optional<TensorView> bias, int gate, bool constant_weight, TensorView out_in,
                     Optional<TensorView> out_scale, bool out_block, int rows, int tokens, int splits, int multicast,
                     int stages, int tail) {
  const Argument x("x", x_in), weight("weight", weight_in), out("out", out_in);
  gemm::Problem problem = check_problem(x.of_type({kE4m3}), weight, bias, gate, constant_weight,
                                        out_scale ? out.of_type({kE4m3}) : out.floating());
  if (out_scale) {
    require(problem.gated() && out.size(1) % 16 == 0,
            "out_scale needs a gated GEMM whose output has a multiple of 16 columns, got ", out.size(1));
    const Argument scale("out_scale", *out_scale);
    out.aligned_rows();
    if (out_block) {
      problem.out_blocks = check_output_blocks(scale, out);
      scale.apart_from(x).apart_from(weight).apart_from("x_scale", x_scale).apart_from("weight_scale", weight_scale);
    } else {
      problem.out_scale = check_one_scale(scale, out);
    }
  }
  require(!x.on_gpu() || chip_of(x.device()) != Chip::kBlackwell, "x must not be e4m3 on a Blackwell GPU");
  problem.x = in_pairs(problem.x), problem.weight = in_pairs(problem.weight);
  problem.x_scale = check_scale("x_scale", x_scale, x, 0);
  problem.weight_scale = check_scale("weight_scale", weight_scale, weight, std::countr_zero<unsigned>(kScaleBlock));
  out.apart_from("x_scale", x_scale).apart_from("weight_scale", weight_scale).apart_from("out_scale", out_scale);
  const auto in_blocks = [](TensorView scale) { return scale.ndim() == 2 && scale.size(1) > 1; };
  problem.operands.kind = in_blocks(weight_scale) ? gemm::Operands::kE4m3Blocks
                          : in_blocks(x_scale)    ? gemm::Operands::kE4m3TokenBlocks
                                                  : gemm::Operands::kE4m3;
  return check_and_run(problem, {{rows, tokens}, splits, multicast, stages, tail}, x);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm, run_gemm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(packed_gemm, run_packed_gemm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(scaled_gemm, run_scaled_gemm);

}  // namespace fastbackend::bindings
