#include "attention/attention.h"

#include <cmath>

#include "bindings/attention_plan.h"

namespace fastbackend::bindings {
namespace {

using attention::Geometry;

// The cap multiplies the error of tanh.
constexpr float kMaxSoftcap = 10000;

constexpr const char* kRows = "[tokens, heads, D]";

float positive(const char* name, double value) {
  require(std::isnormal(static_cast<float>(value)) && value > 0, name, " must be positive and finite, got ", value);
  return value;
}

void set_softmax(attention::Problem& problem, const Argument& q, Optional<double> scale, Optional<double> softcap,
                 Optional<TensorView> sinks_in) {
  problem.scale = positive("scale", scale.value_or(1 / std::sqrt(q.size(2))));
  problem.softcap = softcap.has_value() ? positive("softcap", *softcap) : 0;
  require(problem.softcap <= kMaxSoftcap, "softcap must be at most ", kMaxSoftcap, ", got ", problem.softcap);
  if (!sinks_in) return;
  const Argument sinks("sinks", *sinks_in);
  problem.sinks = sinks.beside(q).of_type({kFp32, kBf16, kFp16}).shaped({q.size(1)}, "[heads]").dense_rows().data();
  problem.sinks_dtype = sinks.element();
}

attention::OutputScales check_out_scales(Optional<TensorView> given, Optional<TensorView> blocks, const Argument& q,
                                         Chip chip) {
  if (!given && !blocks) return {};
  require(!given || !blocks, "out_scale must be None if out_block is set, since each block gets its own");
  const char* name = given ? "out_scale" : "out_block";
  const int multiple = given ? 16 : kScaleBlock;
  require(chip != Chip::kBlackwell, name, " must not be given on a Blackwell GPU");
  require(q.size(2) % multiple == 0, "q must have a head size that is a multiple of ", multiple, " with ", name,
          ", got ", q.size(2));
  if (given) return {check_one_scale({name, *given}, q)};
  const Argument scales(name, *blocks);
  scales.beside(q).of_type({kFp32}).shaped({q.size(1) * q.size(2) / kScaleBlock, q.size(0)},
                                           "[tokens, blocks], transposed");
  return {nullptr, scales.dense_rows().writable().data<float>(), (*blocks).stride(0)};
}

bool paged_attention(TensorView q_in, TensorView k_cache_in, TensorView v_cache_in, TensorView block_table_in,
                     TensorView query_start_in, TensorView seq_lens_in, bool causal, Optional<double> scale,
                     int64_t window, Optional<double> softcap, Optional<TensorView> sinks_in,
                     Optional<TensorView> k_scale, Optional<TensorView> v_scale, Optional<int64_t> max_query_len,
                     TensorView work, TensorView scratch, TensorView out_in, Optional<TensorView> lse,
                     Optional<TensorView> out_scale, Optional<TensorView> block_scales, bool masked, bool invariant) {
  const Argument q("q", q_in), k_cache("k_cache", k_cache_in), v_cache("v_cache", v_cache_in), out("out", out_in);
  const Argument table("block_table", block_table_in), seq_lens("seq_lens", seq_lens_in);
  q.floating().shaped({kAnySize, kAnySize, kAnySize}, kRows);
  const CacheScales scales = check_caches(k_cache, v_cache, k_scale, v_scale, q, kAnySize);
  q.aligned_rows();
  const Geometry geometry = check_geometry({"query_start", query_start_in}, seq_lens.beside(q), q.size(0), q.size(1),
                                           k_cache.size(2), q.size(2), causal, window, masked, invariant);
  require(!scales.e4m3 || geometry.chip != Chip::kBlackwell, "k_cache must not be e4m3 on a Blackwell GPU");
  check_table(table, seq_lens, k_cache.size(1), "k_cache must have a page size that is");
  const attention::OutputScales out_scales = check_out_scales(out_scale, block_scales, q, geometry.chip);
  (out_scale || block_scales ? out.beside(q).of_type({kE4m3}) : out.like(q))
      .shaped({q.size(0), q.size(1), q.size(2)}, kRows)
      .aligned_rows()
      .writable();

  attention::Problem problem = {q.element(),       geometry,          q.view<3>(),    out.view<3>(),
                                k_cache.view<4>(), v_cache.view<4>(), table.view<2>()};
  set_softmax(problem, q, scale, softcap, sinks_in);
  problem.max_query_len = clamp<int64_t>(max_query_len.value_or(0), 0, kMaxSize);
  problem.memory = check_plan(geometry, seq_lens, work, scratch);
  problem.scales = scales;
  problem.out_scales = out_scales;
  if (lse) {
    require((*lse).IsContiguous(), "lse must be contiguous");
    problem.lse = Argument("lse", *lse)
                      .beside(q)
                      .of_type({kFp32})
                      .shaped({q.size(0), q.size(1)}, "[tokens, heads]")
                      .data<float>();
  }
  for (const Argument& input : {q, k_cache, v_cache, table, seq_lens}) out.apart_from(input);
  out.apart_from("query_start", query_start_in).apart_from("sinks", sinks_in).apart_from("out_scale", out_scale);
  out.apart_from("k_scale", k_scale).apart_from("v_scale", v_scale);
  out.apart_from("plan.work", work).apart_from("plan.scratch", scratch);
  if (!q.on_gpu() || geometry.tokens == 0) return false;
  attention::run(problem, OnDeviceOf(q).queue());
  return true;
}

// [tokens, heads, D] as pages of one key.
Tensor<4> in_runs(const Argument& rows) {
  const auto [data, size, stride] = rows.view<3>();
  return {data, {size[0], 1, size[1], size[2]}, {stride[0], stride[0], stride[1], 1}};
}

bool varlen_attention(TensorView q_in, TensorView k_in, TensorView v_in, TensorView rows_in, TensorView seq_start_in,
                      TensorView seq_lens_in, bool causal, Optional<double> scale, int64_t window,
                      Optional<double> softcap, Optional<TensorView> sinks, int64_t max_len, TensorView work,
                      TensorView scratch, TensorView out_in, bool invariant) {
  const Argument q("q", q_in), k("k", k_in), v("v", v_in), out("out", out_in);
  const Argument rows("plan.rows", rows_in), seq_start("plan.seq_start", seq_start_in),
      seq_lens("plan.seq_lens", seq_lens_in);
  q.floating().shaped({kAnySize, kAnySize, kAnySize}, kRows).aligned_rows();
  k.like(q).shaped({q.size(0), kAnySize, q.size(2)}, "[tokens, kv_heads, D]").aligned_rows();
  v.like(q).shaped({q.size(0), k.size(1), q.size(2)}, "[tokens, kv_heads, D]").aligned_rows();
  out.like(q).shaped({q.size(0), q.size(1), q.size(2)}, kRows).aligned_rows().writable();
  const Geometry geometry = check_geometry(seq_start, seq_lens.beside(q), q.size(0), q.size(1), k.size(1), q.size(2),
                                           causal, window, false, invariant);
  attention::Problem problem = {q.element(),
                                geometry,
                                q.view<3>(),
                                out.view<3>(),
                                in_runs(k),
                                in_runs(v),
                                check_table(rows, seq_lens, 1 << attention::kRunShift, "")};
  set_softmax(problem, q, scale, softcap, sinks);
  problem.max_query_len = clamp<int64_t>(max_len, 0, kMaxSize);
  problem.memory = check_plan(geometry, seq_lens, work, scratch);
  problem.in_runs = true;
  for (const Argument& input : {q, k, v, rows, seq_start, seq_lens}) out.apart_from(input);
  out.apart_from("sinks", sinks).apart_from("plan.work", work).apart_from("plan.scratch", scratch);
  if (!q.on_gpu() || geometry.tokens == 0) return false;
  attention::run(problem, OnDeviceOf(q).queue());
  return true;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(varlen_attention, varlen_attention);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(paged_attention, paged_attention);

}  // namespace fastbackend::bindings
