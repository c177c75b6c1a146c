#include "experts/experts.h"

#include <tvm/ffi/container/shape.h>

#include "bindings/arguments.h"

namespace fastbackend::bindings {
namespace {

using experts::kMaxChosen;
using experts::kMaxExperts;
using gemm::Operands;

// Contiguous.
template <class T>
T* check_choices(const Argument& choices, DLDataType type, const Argument& rows, int64_t k) {
  const auto view =
      choices.of_type({type}).beside(rows).shaped({rows.size(0), k}, "[tokens, k]").dense_rows().view<2>();
  require(rows.size(0) <= 1 || view.stride[0] == k, choices.name(), " must be contiguous");
  return choices.data<T>();
}

bool run_route(TensorView logits_in, int k, bool sigmoid, bool renormalize, Optional<TensorView> bias_in, int groups,
               int top_groups, double scale, TensorView weights, TensorView ids) {
  const Argument logits("logits", logits_in);
  logits.of_type({kBf16, kFp16, kFp32}).shaped({kAnySize, kAnySize}, "[tokens, E]").dense_rows();
  const int64_t count = logits.size(1);
  require(count >= 1 && count <= kMaxExperts, "logits must be for 1 to ", kMaxExperts, " experts, got ", count);
  require(groups >= 1 && groups <= experts::kMaxGroups && count % groups == 0, "groups must be from 1 to ",
          experts::kMaxGroups, " and divide the ", count, " experts, got ", groups);
  require(top_groups >= 1 && top_groups <= groups, "top_groups must be from 1 to ", groups, ", got ", top_groups);
  const int64_t most = lesser<int64_t>(kMaxChosen, count / groups * top_groups);
  require(k >= 1 && k <= most, "k must be from 1 to ", most, ", got ", k);
  experts::Routing routing = {.dtype = logits.element(),
                              .logits = logits.view<2>(),
                              .k = k,
                              .groups = groups,
                              .top_groups = top_groups,
                              .sigmoid = sigmoid,
                              .renormalize = renormalize,
                              .scale = static_cast<float>(scale),
                              .weights = check_choices<float>({"weights", weights}, kFp32, logits, k),
                              .ids = check_choices<int>({"ids", ids}, kInt32, logits, k)};
  if (bias_in) {
    const Argument bias("bias", *bias_in);
    routing.bias = bias.of_type({kBf16, kFp16, kFp32}).beside(logits).shaped({count}, "[E]").dense_rows().data();
    routing.bias_dtype = bias.element();
  }
  if (!logits.on_gpu() || logits.size(0) == 0) return false;
  experts::route(routing, OnDeviceOf(logits).queue());
  return true;
}

// One factor for all experts, or for each one factor, one for each row, or one for each block.
void check_scale(experts::Stack& stack, const Argument& scale, TensorView tensor, const Argument& x, int64_t count) {
  const int64_t n = stack.operands.n, row_blocks = ceil_div<int64_t>(n, kScaleBlock);
  const int64_t blocks = ceil_div(stack.operands.k, kScaleBlock);
  scale.beside(x).of_type({kFp32});
  const auto size = [&](int i) { return i < scale.rank() ? scale.size(i) : 1; };
  const auto stride = [&](int i) { return size(i) > 1 ? tensor.stride(i) : 0; };
  const auto is = [&](int64_t rows, int64_t columns) {
    return size(0) == count && size(1) == rows && size(2) == columns;
  };
  require(scale.rank() <= 3 && (scale.elements() == 1 || is(1, 1) || is(n, 1) || is(row_blocks, blocks)), scale.name(),
          " must have one element, or the shape [", count, "], [", count, ", ", n, "] or [", count, ", ", row_blocks,
          ", ", blocks, "]");
  require(size(0) * stride(0) + size(1) * stride(1) + size(2) * stride(2) <= kMaxSize, scale.name(),
          " must span at most 2^30 elements");
  stack.operands.kind = is(n, 1) ? Operands::kE4m3TokenBlocks : Operands::kE4m3Blocks;
  stack.scale = {scale.data<float>(), is(n, 1) ? 0 : std::countr_zero<unsigned>(kScaleBlock),
                 static_cast<int>(stride(1)), static_cast<int>(stride(2))};
  stack.scale_stride = stride(0);
}

struct Given {
  const char *name, *scale_name, *bias_name, *meaning;
  TensorView weight;
  Optional<TensorView> extra;  // for a packed weight, as are the next two
  int kind, span;
  Optional<TensorView> scale, bias;
};

experts::Stack check_stack(const Given& given, const Argument& x, const Argument& out, int64_t count, int n, int k) {
  const Argument weight(given.name, given.weight);
  const bool e4m3 = weight.beside(x).dtype() == kE4m3;
  require(e4m3 == given.scale.has_value(), given.scale_name, " must be given if, and only if, ", given.name,
          " is float8_e4m3fn");
  require(count * n <= kMaxSize / 2, given.name, " must have at most 2^29 rows in all, got ", count * n);
  experts::Stack stack = {{Operands::kSixteenBits, n, k}};
  if (given.extra) {
    const Argument extra(given.name, *given.extra);
    const auto kind = stack.operands.kind = Operands::Kind(given.kind);
    const auto granules = gemm::Granules::of(kind, given.span);
    require(granules.bytes > 0, given.name, " must have a layout that a pack function made");
    weight.of_type({kUint8})
        .shaped({count * n / gemm::kUnitRows, granules.unit_bytes(ceil_div(k, kSlabColumns))}, "[units, bytes]")
        .aligned_rows();
    require(weight.size(0) == 1 || given.weight.stride(0) == weight.size(1), given.name, " must be contiguous");
    extra.like(weight).shaped({kind == Operands::kLossless ? kAnySize : 4 * count * n}, "[bytes]").aligned_rows();
    out.apart_from(extra);
    stack.rows = weight.view<2>();
    stack.packing = {granules, given.span, extra.data(), static_cast<uint32_t>(extra.size(0))};
  } else {
    if (!e4m3) weight.like(x);
    const auto [data, size, stride] = weight.shaped({count, n, k}, given.meaning).aligned_rows().view<3>();
    require(count == 1 || stride[0] == n * stride[1], given.name, " must have evenly spaced rows, got strides of ",
            stride[0], " and ", stride[1]);
    stack.rows = {data, {count * n, k}, {stride[1], 1}};
    if (e4m3)
      stack.rows = in_pairs(stack.rows), check_scale(stack, {given.scale_name, *given.scale}, *given.scale, x, count);
  }
  if (given.bias) {
    stack.bias = Argument(given.bias_name, *given.bias).like(x).shaped({count, n}, "[E, N]").dense_rows().data();
    stack.bias_stride = given.bias.value().stride(0);
  }
  out.apart_from(weight).apart_from(given.scale_name, given.scale).apart_from(given.bias_name, given.bias);
  return stack;
}

void check_launch(const experts::Launch& launch, int tokens, const Operands& operands) {
  const experts::Kernel* kernel = experts::kernel_for(operands, {launch.rows, tokens});
  require(kernel, "config: these weights have no kernel for tiles of ", launch.rows, " by ", tokens);
  require(kernel->stages(launch.half_sm) >= 2, "config: this kernel needs more than half of an SM");
  require(launch.ctas >= 1 && launch.ctas <= 4096, "config: a launch must have 1 to 4096 CTAs, got ", launch.ctas);
}

bool run_experts(TensorView x_in, TensorView w13, Optional<TensorView> w13_extra, Optional<TensorView> w13_scale,
                 Optional<TensorView> w13_bias, TensorView w2, Optional<TensorView> w2_extra,
                 Optional<TensorView> w2_scale, Optional<TensorView> w2_bias, TensorView weights, TensorView ids_in,
                 Optional<TensorView> expert_map, int activation, bool weight_input, bool constant_weight,
                 TensorView out_in, TensorView workspace_in, int w13_kind, int w13_span, int w2_kind, int w2_span,
                 int64_t count, int64_t inner, int tile_tokens, int up_rows, int up_ctas, bool up_half_sm,
                 int down_rows, int down_ctas, bool down_half_sm) {
  const Argument x("x", x_in), ids("ids", ids_in), out("out", out_in), workspace("workspace", workspace_in);
  x.floating().shaped({kAnySize, kAnySize}, "[tokens, H]"), ids.shaped({x.size(0), kAnySize}, "[tokens, k]");
  const int64_t tokens = x.size(0), hidden = x.size(1), k = ids.size(1);
  const bool e4m3 = w13.dtype() == kE4m3;
  const int vector = e4m3 ? 16 : 8;
  require(e4m3 == (w2.dtype() == kE4m3), "w2 must be float8_e4m3fn if, and only if, w13 is");
  require(hidden > 0 && hidden % vector == 0, "x must have an H that is a positive multiple of ", vector, ", got ",
          hidden);
  require(inner > 0 && inner % vector == 0 && inner <= kMaxSize / 4, "w2 must have an I that is a multiple of ", vector,
          ", from there to 2^28, got ", inner);
  require(count >= 1 && count <= kMaxExperts, "w13 must hold 1 to ", kMaxExperts, " experts, got ", count);
  require(k >= 1 && k <= kMaxChosen, "ids must have 1 to ", kMaxChosen, " experts for each token, got ", k);
  const int64_t widest = std::max({hidden, inner, tokens > 1 ? x_in.stride(0) : 0, int64_t{512}});
  require(tokens * k <= 8 * kMaxSize / widest, "x must have at most ", 8 * kMaxSize / widest / k,
          " tokens in this layer, got ", tokens);
  x.aligned_rows();
  out.like(x).shaped({tokens, hidden}, "[tokens, H]").aligned_rows().writable();
  out.apart_from("weights", weights).apart_from(ids).apart_from("expert_map", expert_map);

  experts::Layer layer = {
      .dtype = x.element(),
      .x = x.view<2>(),
      .out = out.view<2>(),
      .experts = static_cast<int>(count),
      .w13 = check_stack(
          {"w13", "w13_scale", "w13_bias", "[E, 2 I, H]", w13, w13_extra, w13_kind, w13_span, w13_scale, w13_bias}, x,
          out, count, 2 * inner, hidden),
      .w2 = check_stack({"w2", "w2_scale", "w2_bias", "[E, H, I]", w2, w2_extra, w2_kind, w2_span, w2_scale, w2_bias},
                        x, out, count, hidden, inner),
      .activation = experts::Activation{activation},
      .k = static_cast<int>(k),
      .weights = check_choices<float>({"weights", weights}, kFp32, x, k),
      .ids = check_choices<int>(ids, kInt32, x, k),
      .id_count = static_cast<int>(count),
      .weight_input = weight_input,
      .constant_weight = constant_weight};
  if (expert_map) {
    const Argument map("expert_map", *expert_map);
    layer.expert_map = map.of_type({kInt32}).beside(x).shaped({kAnySize}, "[all experts]").dense_rows().data<int>();
    layer.id_count = map.size(0);
  }
  if (!x.on_gpu() || tokens == 0) return false;

  require(chip_of(x.device()) == Chip::kHopper, "x must be on a GPU of compute capability 9.0 (H100, H200)");
  const experts::Config config = {tile_tokens, {up_rows, up_ctas, up_half_sm}, {down_rows, down_ctas, down_half_sm}};
  check_launch(config.up, tile_tokens, layer.w13.operands), check_launch(config.down, tile_tokens, layer.w2.operands);
  require(workspace.of_type({kUint8}).beside(x).aligned_rows().elements() >=
              experts::workspace_bytes(tokens, k, count, hidden, inner, e4m3),
          "workspace must have the size that the library asked for");
  experts::run(layer, config, workspace.data(), OnDeviceOf(x).queue());
  return true;
}

// Rows, tokens, and whether two CTAs fit on an SM, of each kernel that takes such a weight.
tvm::ffi::Shape tile_shapes(int kind, int n, int k) {
  std::vector<int64_t> fields;
  for (const experts::Kernel& kernel : experts::kernels()) {
    if (!kernel.takes({Operands::Kind(kind), n, k}, kernel.tile)) continue;
    fields.insert(fields.end(), {kernel.tile.rows, kernel.tile.tokens, kernel.fits_twice()});
  }
  return fields;
}

int kernel_count() { return experts::kernels().size(); }

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(route, run_route);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(experts, run_experts);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(experts_workspace_bytes, experts::workspace_bytes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(experts_tile_shapes, tile_shapes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(experts_kernel_count, kernel_count);

}  // namespace fastbackend::bindings
