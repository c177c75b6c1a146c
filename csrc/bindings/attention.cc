#include "attention/attention.h"

#include <bit>
#include <cmath>

#include "bindings/arguments.h"

namespace fastbackend::bindings {
namespace {

using attention::Geometry;
using attention::PlanMemory;

constexpr int kMaxHeads = 4096;

// The cap multiplies the error of tanh.
constexpr float kMaxSoftcap = 10000;

// No Hopper or Blackwell GPU has more, and a plan's size must not depend on where it is checked.
constexpr int kMaxSms = 160;

Geometry check_geometry(const Argument& query_start, const Argument& seq_lens, int64_t tokens, int64_t heads,
                        int64_t kv_heads, int64_t head_size, bool causal, int64_t window, bool invariant) {
  seq_lens.of_type({kInt32}).shaped({kAnySize}, "[requests]").dense_rows();
  const int64_t requests = seq_lens.size(0);
  require(requests <= attention::kMaxRequests, "seq_lens must hold at most ", attention::kMaxRequests,
          " requests, got ", requests);
  query_start.beside(seq_lens).of_type({kInt32}).shaped({requests + 1}, "[requests + 1]").dense_rows();
  require(heads >= 1 && heads <= kMaxHeads, "num_heads (of q) must be from 1 to ", kMaxHeads, ", got ", heads);
  require(kv_heads >= 1 && heads % kv_heads == 0, "num_kv_heads (of k_cache) must divide num_heads (of q), got ",
          kv_heads, " and ", heads);
  const Chip chip = seq_lens.on_gpu() ? chip_of(seq_lens.device()) : Chip::kHopper;
  require(head_size >= 8 && head_size <= attention::max_head_size(chip) && head_size % 8 == 0,
          "head_size (of q) must be a multiple of 8 up to ", attention::max_head_size(chip),
          chip == Chip::kBlackwell ? " on Blackwell" : "", ", got ", head_size);
  require(tokens >= 0 && tokens <= kMaxSize / 4 / heads,
          "num_tokens (of q) times num_heads must be from 0 to 2^28, got ", tokens, " times ", heads);
  return {static_cast<int>(requests),
          static_cast<int>(tokens),
          static_cast<int>(heads),
          static_cast<int>(kv_heads),
          static_cast<int>(head_size),
          attention::Mask::make(causal, lesser(window, kMaxSize)),
          chip,
          invariant};
}

PlanMemory check_plan(const Geometry& geometry, const Argument& seq_lens, TensorView work_in, TensorView scratch_in) {
  const Argument work("plan.work", work_in), scratch("plan.scratch", scratch_in);
  work.beside(seq_lens).of_type({kInt32}).shaped({kAnySize}, "[words]").aligned_rows();
  scratch.beside(seq_lens).of_type({kFp32}).shaped({kAnySize}, "[floats]").aligned_rows();
  work.apart_from(scratch).apart_from(seq_lens);
  const PlanMemory memory{work.data(), 4 * work.size(0), scratch.data<float>(), scratch.size(0)};
  const int64_t floats = int64_t{kMaxSms} * (geometry.batch_invariant ? 192 : 128) * (geometry.head_size + 1);
  require(memory.scratch_floats >= floats, "plan.scratch must hold at least ", floats,
          " floats for this head size, got ", memory.scratch_floats);
  const int64_t bytes = attention::work_bytes_needed(geometry, memory, kMaxSms);
  require(memory.work_bytes >= bytes, "plan.work must hold at least ", bytes, " bytes for ", geometry.tokens,
          " tokens in ", geometry.requests, " requests, got ", memory.work_bytes);
  return memory;
}

Tensor<2> check_table(const Argument& table, const Argument& seq_lens, uint64_t page_size, const char* page_size_must) {
  table.beside(seq_lens).of_type({kInt32}).shaped({seq_lens.size(0), kAnySize}, "[requests, pages]").dense_rows();
  require(table.size(1) <= 1 || (page_size >= 16 && std::has_single_bit(page_size)), page_size_must,
          " a power of two from 16, got ", page_size);
  return table.view<2>();
}

bool plan_attention(TensorView query_start_in, TensorView seq_lens_in, int64_t tokens, int64_t heads, int64_t kv_heads,
                    int64_t head_size, bool causal, int64_t window, Optional<TensorView> block_table, int64_t page_size,
                    TensorView work, TensorView scratch, bool invariant) {
  const Argument query_start("query_start", query_start_in), seq_lens("seq_lens", seq_lens_in);
  const Geometry geometry =
      check_geometry(query_start, seq_lens, tokens, heads, kv_heads, head_size, causal, window, invariant);
  const PlanMemory memory = check_plan(geometry, seq_lens, work, scratch);
  attention::Lengths lengths = {query_start.data<int>(), seq_lens.data<int>()};
  if (block_table) {
    require(page_size >= 1 && page_size <= kMaxSize, "page_size must be from 1 to 2^30, got ", page_size);
    lengths.block_table = check_table({"block_table", *block_table}, seq_lens, page_size, "page_size must be");
    lengths.page_shift = attention::page_shift(lengths.block_table, page_size);
  }
  Argument("plan.work", work).apart_from(query_start).apart_from("block_table", block_table);
  if (!seq_lens.on_gpu()) return false;
  attention::plan(geometry, lengths, memory, OnDeviceOf(seq_lens).queue());
  return true;
}

float positive(const char* name, double value) {
  require(std::isnormal(static_cast<float>(value)) && value > 0, name, " must be positive and finite, got ", value);
  return value;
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
                     Optional<TensorView> out_scale, Optional<TensorView> block_scales, bool invariant) {
  const Argument q("q", q_in), k_cache("k_cache", k_cache_in), v_cache("v_cache", v_cache_in), out("out", out_in);
  const Argument table("block_table", block_table_in), seq_lens("seq_lens", seq_lens_in);
  constexpr const char* kRows = "[tokens, heads, D]";
  q.floating().shaped({kAnySize, kAnySize, kAnySize}, kRows);
  const CacheScales scales = check_caches(k_cache, v_cache, k_scale, v_scale, q, kAnySize);
  require(!scales.e4m3 || q.size(2) <= attention::kMaxE4m3HeadSize, "q must have a head size of at most ",
          attention::kMaxE4m3HeadSize, " with an e4m3 cache, got ", q.size(2));
  q.aligned_rows();
  const Geometry geometry = check_geometry({"query_start", query_start_in}, seq_lens.beside(q), q.size(0), q.size(1),
                                           k_cache.size(2), q.size(2), causal, window, invariant);
  require(!scales.e4m3 || geometry.chip != Chip::kBlackwell, "k_cache must not be e4m3 on a Blackwell GPU");
  check_table(table, seq_lens, k_cache.size(1), "k_cache must have a page size that is");
  const attention::OutputScales out_scales = check_out_scales(out_scale, block_scales, q, geometry.chip);
  (out_scale || block_scales ? out.beside(q).of_type({kE4m3}) : out.like(q))
      .shaped({q.size(0), q.size(1), q.size(2)}, kRows)
      .aligned_rows()
      .writable();

  attention::Problem problem = {q.element(),       geometry,          q.view<3>(),    out.view<3>(),
                                k_cache.view<4>(), v_cache.view<4>(), table.view<2>()};
  problem.scale = positive("scale", scale.value_or(1 / std::sqrt(geometry.head_size)));
  problem.softcap = softcap.has_value() ? positive("softcap", *softcap) : 0;
  require(problem.softcap <= kMaxSoftcap, "softcap must be at most ", kMaxSoftcap, ", got ", problem.softcap);
  problem.max_query_len = clamp<int64_t>(max_query_len.value_or(0), 0, kMaxSize);
  problem.memory = check_plan(geometry, seq_lens, work, scratch);
  problem.scales = scales;
  problem.out_scales = out_scales;
  if (sinks_in) {
    const Argument sinks("sinks", *sinks_in);
    problem.sinks =
        sinks.beside(q).of_type({kFp32, kBf16, kFp16}).shaped({geometry.heads}, "[heads]").dense_rows().data();
    problem.sinks_dtype = sinks.element();
  }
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

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan_attention, plan_attention);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(paged_attention, paged_attention);

}  // namespace fastbackend::bindings
