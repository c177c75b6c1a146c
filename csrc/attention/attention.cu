#include <bit>

#include "attention/params.h"
#include "attention/plan/batch.h"
#include "common/e4m3.cuh"

namespace fastbackend::attention {
namespace {

Width choose_width(const Problem& problem) {
  const Geometry& geometry = problem.geometry;
  const int64_t group = geometry.heads / geometry.kv_heads;
  if (geometry.batch_invariant) return kWide;
  if (problem.max_query_len > 0) return problem.max_query_len * group <= 64 ? kNarrow : kWide;
  // A higher mean than speculative decoding gives is more likely to hide a long prefill among decodes.
  const int mean = ceil_div(geometry.tokens, greater(1, geometry.requests));
  return mean <= 8 && mean * group <= 64 ? kNarrow : kWide;
}

CUtensorMap query_map(const Tensor<3>& q, const Packing& packing, int box_tokens) {
  return tensor_map(q.data, {{{q.size[2], 1, kSlabColumns},
                              {packing.group, q.stride[1], packing.heads},
                              {q.size[1] / packing.group, packing.group * q.stride[1]},
                              {q.size[0], q.stride[0], box_tokens}}});
}

CUtensorMap cache_map(const Problem& problem, Tensor<4> cache, int box_keys, int box_channels = kSlabColumns) {
  if (problem.scales.e4m3) cache = in_pairs(cache);
  return tensor_map(cache.data,
                    {{{cache.size[3], 1, box_channels},
                      {cache.size[1], cache.stride[1], problem.in_runs ? 1 : box_keys},
                      {cache.size[2], cache.stride[2]},
                      {cache.size[0], cache.stride[0], problem.in_runs ? box_keys : 1}}},
                    Box::kInSlab);
}

template <class Element, class Stored>
void launch_hopper(const Params& params, bool listed, Width width, Queue queue) {
  listed ? launch_sm90<Element, Stored, ListedMask>(params, width, queue)
         : launch_sm90<Element, Stored, BandMask>(params, width, queue);
}

}  // namespace

void run(const Problem& problem, Queue queue) {
  const Geometry& geometry = problem.geometry;
  const Width width = choose_width(problem);
  const TileShape shape = geometry.tile(width);
  const Packing packing = Packing::make(shape, geometry.heads / geometry.kv_heads);
  const Tensor<2>& table = problem.block_table;
  const bool empty_cache = problem.k_cache.size[0] == 0 || problem.k_cache.size[1] == 0;
  const int64_t page_size = problem.in_runs ? 1 << kRunShift : problem.k_cache.size[1];
  const int step_shift = std::countr_zero<uint32_t>(shape.keys);

  Params params = {
      .list = problem.memory.list(width),
      .block_table = static_cast<const int*>(table.data),
      .table_stride = table.stride[0],
      .signature = problem.memory.signature(geometry),
      .requests = geometry.requests,
      .tokens = geometry.tokens,
      .max_keys = empty_cache ? 0 : static_cast<int>(lesser<int64_t>(table.size[1] * page_size, kMaxKeys))};
  params.page_shift = problem.in_runs ? kRunShift : page_shift(table, page_size);
  params.box_shift = problem.in_runs ? step_shift : lesser(params.page_shift, step_shift);
  params.q_tile_map = query_map(problem.q, packing, packing.tokens);
  params.q_token_map = query_map(problem.q, packing, 1);
  if (!empty_cache) {
    params.k_map = cache_map(problem, problem.k_cache, 1 << params.box_shift);
    params.v_map = cache_map(problem, problem.v_cache, 1 << params.box_shift);
    if (has_tail(width, geometry.head_size) && !geometry.listed && !problem.scales.e4m3) {
      const int tail = geometry.head_size - kSlabColumns;
      params.k_tail_map = cache_map(problem, problem.k_cache, 1 << params.box_shift, tail);
      params.v_tail_map = cache_map(problem, problem.v_cache, 1 << params.box_shift, tail);
    }
  }
  params.band = geometry.band;
  params.packing = packing;
  params.heads = geometry.heads;
  params.head_size = geometry.head_size;
  params.by_heads = Divisor::of(geometry.heads);
  params.to_log2 = kLog2E * (problem.softcap > 0 ? problem.softcap : problem.scale);
  params.to_tanh = problem.softcap > 0 ? problem.scale / problem.softcap : 0;
  params.sinks = problem.sinks;
  params.sinks_dtype = problem.sinks_dtype;
  params.out = problem.out.data;
  params.out_token_stride = problem.out.stride[0];
  params.out_head_stride = problem.out.stride[1];
  params.out_scales = problem.out_scales;
  params.lse = problem.lse;
  params.partial_rows = problem.memory.scratch;
  params.partial_lse = params.partial_rows + problem.memory.rows(geometry) * geometry.head_size;
  params.scales = problem.scales;
  if (geometry.chip == Chip::kBlackwell) {
    const int tickets = Batch::make(geometry, {}, problem.memory, width, sm_count(queue.device)).max_items();
    return with_element(problem.dtype, [&]<class Element>(Element) { launch_sm100<Element>(params, tickets, queue); });
  }
  with_element(problem.dtype, [&]<class Element>(Element) {
    problem.scales.e4m3 ? launch_hopper<Element, E4m3>(params, geometry.listed, width, queue)
                        : launch_hopper<Element, Element>(params, geometry.listed, width, queue);
  });
}

}  // namespace fastbackend::attention
