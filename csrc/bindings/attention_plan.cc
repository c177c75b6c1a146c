#include "bindings/attention_plan.h"

#include <bit>

namespace fastbackend::bindings {

using attention::Geometry;
using attention::PlanMemory;

constexpr int kMaxHeads = 4096;

// No Hopper or Blackwell GPU has more, and a plan's size must not depend on where it is checked.
constexpr int kMaxSms = 160;

Geometry check_geometry(const Argument& query_start, const Argument& seq_lens, int64_t tokens, int64_t heads,
                        int64_t kv_heads, int64_t head_size, bool causal, int64_t window, bool masked, bool invariant) {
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
  require(!masked || causal, "causal must be True with a mask");
  require(!masked || chip != Chip::kBlackwell, "mask must be None on a Blackwell GPU");
  return {static_cast<int>(requests),
          static_cast<int>(tokens),
          static_cast<int>(heads),
          static_cast<int>(kv_heads),
          static_cast<int>(head_size),
          attention::Band::make(causal, lesser(window, kMaxSize)),
          chip,
          invariant,
          masked};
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

namespace {

attention::Mask check_mask(const Geometry& geometry, const Argument& seq_lens, Optional<int64_t> chunk,
                           Optional<TensorView> ranges, Optional<TensorView> tree) {
  require(chunk.value_or(1) >= 1, "mask.chunk must be at least 1 or None, got ", chunk.value_or(1));
  require(!ranges || !tree, "mask.tree must be None if mask.ranges is given");
  attention::Mask mask = {static_cast<int>(lesser<int64_t>(chunk.value_or(kMaxSize), attention::kUnbounded))};
  if (ranges) {
    mask.ranges = Argument("mask.ranges", *ranges)
                      .beside(seq_lens)
                      .of_type({kInt32})
                      .shaped({geometry.requests, kAnySize, 2}, "[requests, ranges, 2]")
                      .dense_rows()
                      .view<3>();
  }
  if (tree) {
    mask.tree = Argument("mask.tree", *tree)
                    .beside(seq_lens)
                    .of_type({kInt64})
                    .shaped({geometry.tokens}, "[tokens]")
                    .dense_rows()
                    .data<uint64_t>();
  }
  return mask;
}

bool plan_attention(TensorView query_start_in, TensorView seq_lens_in, int64_t tokens, int64_t heads, int64_t kv_heads,
                    int64_t head_size, bool causal, int64_t window, Optional<int64_t> chunk,
                    Optional<TensorView> ranges, Optional<TensorView> tree, Optional<TensorView> block_table,
                    int64_t page_size, TensorView work, TensorView scratch, bool invariant) {
  const Argument query_start("query_start", query_start_in), seq_lens("seq_lens", seq_lens_in);
  const Geometry geometry = check_geometry(query_start, seq_lens, tokens, heads, kv_heads, head_size, causal, window,
                                           chunk || ranges || tree, invariant);
  const PlanMemory memory = check_plan(geometry, seq_lens, work, scratch);
  attention::Lengths lengths = {query_start.data<int>(), seq_lens.data<int>()};
  lengths.mask = check_mask(geometry, seq_lens, chunk, ranges, tree);
  if (block_table) {
    require(page_size >= 1 && page_size <= kMaxSize, "page_size must be from 1 to 2^30, got ", page_size);
    lengths.block_table = check_table({"block_table", *block_table}, seq_lens, page_size, "page_size must be");
    lengths.page_shift = attention::page_shift(lengths.block_table, page_size);
  }
  Argument("plan.work", work).apart_from(query_start).apart_from("block_table", block_table);
  Argument("plan.work", work).apart_from("mask.ranges", ranges).apart_from("mask.tree", tree);
  if (!seq_lens.on_gpu() && geometry.listed) attention::list_sights(geometry, lengths, memory);
  if (!seq_lens.on_gpu()) return false;
  attention::plan(geometry, lengths, memory, OnDeviceOf(seq_lens).queue());
  return true;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan_attention, plan_attention);

}  // namespace fastbackend::bindings
