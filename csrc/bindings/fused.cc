#include "fused/fused.h"

#include <cmath>

#include "bindings/arguments.h"
#include "common/math.h"

namespace fastbackend::bindings {
namespace {

// One launch has a thread for every 16 of these.
void check_element_count(const Argument& rows) {
  require(rows.size(0) * rows.size(1) <= (int64_t{1} << 36) / rows.size(2), rows.name(),
          " must have at most 2^36 elements");
}

fused::CacheWrite check_write(const Argument& k, TensorView v_in, TensorView k_cache_in, TensorView v_cache_in,
                              TensorView slots_in, Optional<TensorView> k_scale, Optional<TensorView> v_scale) {
  const Argument v("v", v_in), k_cache("k_cache", k_cache_in), v_cache("v_cache", v_cache_in), slots("slots", slots_in);
  constexpr const char* kRows = "[tokens, kv_heads, D]";
  k.floating().shaped({kAnySize, kAnySize, kAnySize}, kRows);
  require(k.size(1) > 0, "k must have at least one head");
  const CacheScales scales = check_caches(k_cache, v_cache, k_scale, v_scale, k, k.size(1));
  check_element_count(k.aligned_rows());
  v.like(k).shaped({k.size(0), k.size(1), k.size(2)}, kRows).aligned_rows();
  v_cache.apart_from(k_cache);
  slots.beside(k).of_type({kInt64}).shaped({kAnySize}, "[tokens]").dense_rows();
  require(slots.size(0) <= k.size(0), "slots must have at most one entry for each of the ", k.size(0),
          " rows of k, got ", slots.size(0));
  for (const Argument& cache : {k_cache, v_cache})
    cache.apart_from(k).apart_from(v).apart_from(slots).apart_from("k_scale", k_scale).apart_from("v_scale", v_scale);
  return {k.element(),           k.view<3>(),   v.view<3>(), k_cache.writable().view<4>(), v_cache.writable().view<4>(),
          slots.data<int64_t>(), slots.size(0), scales};
}

bool write_kv(TensorView k_in, TensorView v, TensorView k_cache, TensorView v_cache, TensorView slots,
              Optional<TensorView> k_scale, Optional<TensorView> v_scale) {
  const Argument k("k", k_in);
  const fused::CacheWrite write = check_write(k, v, k_cache, v_cache, slots, k_scale, v_scale);
  if (!k.on_gpu() || write.slot_count == 0) return false;
  fused::write_kv(write, OnDeviceOf(k).queue());
  return true;
}

fused::NormSettings check_norm_settings(double eps, double weight_offset) {
  require(eps >= 0 && std::isfinite(static_cast<float>(eps)), "eps must be finite and at least 0, got ", eps);
  require(std::isfinite(static_cast<float>(weight_offset)), "weight_offset must be finite, got ", weight_offset);
  return {static_cast<float>(eps), static_cast<float>(weight_offset)};
}

// Of a norm over the last dimension of `x`.
const void* check_norm_weight(const char* name, Optional<TensorView> weight, const Argument& x, const char* meaning) {
  return weight ? Argument(name, *weight).like(x).shaped({x.size(-1)}, meaning).aligned_rows().data() : nullptr;
}

bool rope_write_kv(TensorView q_in, TensorView k_in, TensorView v, TensorView positions_in, TensorView cos_sin_in,
                   Optional<TensorView> position_rows, Optional<TensorView> q_weight, Optional<TensorView> k_weight,
                   bool normalize_v, double eps, double weight_offset, TensorView k_cache, TensorView v_cache,
                   TensorView slots, Optional<TensorView> k_scale, Optional<TensorView> v_scale) {
  const Argument q("q", q_in), k("k", k_in), positions("positions", positions_in), cos_sin("cos_sin", cos_sin_in);
  const fused::CacheWrite write = check_write(k, v, k_cache, v_cache, slots, k_scale, v_scale);
  const int64_t tokens = k.size(0), size = k.size(2);
  require(size % 16 == 0, "q and k must have a head size that is a multiple of 16, got ", size);
  check_element_count(q.like(k).shaped({tokens, kAnySize, size}, "[tokens, heads, D]").aligned_rows().writable());
  positions.beside(k).of_type({kInt64});
  cos_sin.beside(k).of_type({k.dtype(), kFp32}).shaped({kAnySize, kAnySize}, "[positions, R]");
  require(cos_sin.size(1) > 0 && cos_sin.size(1) % 16 == 0 && cos_sin.size(1) <= size,
          "cos_sin must have a width that is a multiple of 16 up to the head size, ", size, ", got ", cos_sin.size(1));
  require(cos_sin.aligned_rows().size(0) > 0, "cos_sin must have at least one position");
  fused::Rope rope = {.q = q.view<3>(),
                      .positions = {positions.data()},
                      .cos_sin = cos_sin.view<2>(),
                      .fp32_table = cos_sin.dtype() == kFp32,
                      .q_weight = check_norm_weight("q_weight", q_weight, k, "[D]"),
                      .k_weight = check_norm_weight("k_weight", k_weight, k, "[D]"),
                      .normalizes_v = normalize_v,
                      .norm = check_norm_settings(eps, weight_offset)};
  require(!rope.normalizes() || size <= fused::kMaxNormalizedHead, "q and k must have a head size of at most ",
          fused::kMaxNormalizedHead, " to be normalized, got ", size);
  if (position_rows) {
    const Argument rows("position_rows", *position_rows);
    rope.position_rows =
        rows.beside(k).of_type({kInt32}).shaped({cos_sin.size(1) / 2}, "[R / 2]").dense_rows().data<int>();
    rope.positions = positions.shaped({kAnySize, tokens}, "[rows, tokens]").dense_rows().view<2>();
    require(positions.size(0) > 0, "positions must have at least one row");
  } else {
    positions.shaped({tokens}, "[tokens]").dense_rows();
  }
  const Argument written[] = {q, {"k_cache", k_cache}, {"v_cache", v_cache}};
  for (const Argument& output : written) {
    output.apart_from(positions).apart_from(cos_sin).apart_from("position_rows", position_rows);
    output.apart_from("q_weight", q_weight).apart_from("k_weight", k_weight);
  }
  q.apart_from(k).apart_from("v", v).apart_from(written[1]).apart_from(written[2]).apart_from("slots", slots);
  q.apart_from("k_scale", k_scale).apart_from("v_scale", v_scale);
  if (!k.on_gpu() || tokens == 0) return false;
  fused::rope_write_kv(write, rope, OnDeviceOf(k).queue());
  return true;
}

// The package allocates `values`, and `scales` unless they are given.
fused::Quantized check_quantized(const Argument& x, TensorView values_in, TensorView scales_in, bool given) {
  const Argument values("values", values_in), scales("scale", scales_in);
  require(x.size(1) > 0 && x.size(1) % 16 == 0, "x must have rows whose length is a positive multiple of 16, got ",
          x.size(1));
  values.beside(x).of_type({kE4m3}).shaped({x.size(0), x.size(1)}, "that of x").aligned_rows();
  if (given) return {values.view<2>(), fused::Scaling::kGiven, check_one_scale(scales, x)};
  const bool by_row = scales.beside(x).of_type({kFp32}).shaped({x.size(0), kAnySize}, "[M, blocks]").size(1) == 1;
  scales.shaped({x.size(0), by_row ? 1 : ceil_div<int64_t>(x.size(1), kScaleBlock)}, "[M, blocks]");
  return {values.view<2>(),
          by_row ? fused::Scaling::kRow : fused::Scaling::kBlock,
          scales.data<float>(),
          {scales_in.stride(0), scales_in.stride(1)}};
}

bool quantize(TensorView x_in, TensorView values, TensorView scales, bool given) {
  const Argument x("x", x_in);
  const fused::Quantized to =
      check_quantized(x.floating().shaped({kAnySize, kAnySize}, "[M, K]"), values, scales, given);
  x.aligned_rows();
  if (!x.on_gpu() || x.size(0) == 0) return false;
  fused::quantize(x.element(), x.view<2>(), to, OnDeviceOf(x).queue());
  return true;
}

// With `scales`, `out` is e4m3.
bool rms_norm(TensorView x_in, Optional<TensorView> residual, TensorView weight, double eps, double weight_offset,
              Optional<TensorView> input_weight, TensorView out, Optional<TensorView> sum, Optional<TensorView> scales,
              bool given) {
  const Argument x("x", x_in);
  constexpr const char* kRows = "[tokens, hidden]";
  const int64_t hidden = x.floating().shaped({kAnySize, kAnySize}, kRows).size(1);
  require(hidden > 0 && hidden % 8 == 0 && hidden <= fused::kMaxHidden,
          "x must have a hidden size that is a multiple of 8 up to ", fused::kMaxHidden, ", got ", hidden);
  const auto rows = [&](const char* name, Optional<TensorView> tensor) {
    return tensor ? Argument(name, *tensor).like(x).shaped({x.size(0), hidden}, kRows).aligned_rows().view<2>()
                  : Tensor<2>{};
  };
  const fused::Norm norm = {x.element(),
                            rows("x", x_in),
                            scales ? Tensor<2>{} : rows("out", out),
                            rows("residual", residual),
                            rows("sum", sum),
                            check_norm_weight("weight", weight, x, "[hidden]"),
                            check_norm_weight("input_weight", input_weight, x, "[hidden]"),
                            check_norm_settings(eps, weight_offset),
                            scales ? check_quantized(x, out, *scales, given) : fused::Quantized{}};
  if (residual && norm.out.data == norm.x.data) {  // in place
    for (const Argument& written : {x, Argument("residual", *residual)})
      written.writable().apart_from("weight", weight).apart_from("input_weight", input_weight);
    x.apart_from("residual", residual);
  }
  if (!x.on_gpu() || x.size(0) == 0) return false;
  fused::rms_norm(norm, OnDeviceOf(x).queue());
  return true;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(write_kv, write_kv);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rope_write_kv, rope_write_kv);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(quantize, quantize);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rms_norm, rms_norm);

}  // namespace fastbackend::bindings
