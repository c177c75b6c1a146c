#include "gemm/gemm.h"

#include "common/element.cuh"
#include "gemm/formats/format.h"
#include "gemm/launches.h"
#include "gemm/sm100/shape.h"
#include "gemm/tiles/placement.h"

namespace fastbackend::gemm {
namespace {

CUtensorMap matrix_map(const Tensor<2>& matrix, int box_columns, int box_rows) {
  return tensor_map(matrix.data, {{{matrix.size[1], 1, box_columns}, {matrix.size[0], matrix.stride[0], box_rows}}});
}

// Alternates eight rows of gate with eight of up, so that a thread's two accumulator rows are a gate and its up.
CUtensorMap gated_weight_map(const Tensor<2>& weight, int box_rows) {
  const int64_t half = weight.size[0] / 2, stride = weight.stride[0];
  return tensor_map(weight.data, {{{weight.size[1], 1, kSlabColumns},
                                   {8, stride, 8},
                                   {2, half * stride, 2},
                                   {half / 8, 8 * stride, box_rows / 16}}});
}

CUtensorMap header_map(const Problem& problem, int box_rows, int step_slabs) {
  const Granules& granules = problem.packing.granules;
  const int parts = problem.gated() ? 2 : 1, slabs = problem.operands.slabs(), header_words = granules.header_bytes / 8;
  const int64_t units = problem.weight.size[0], words = units / parts * header_words;
  return tensor_map(static_cast<char*>(problem.weight.data) + units * slabs * granules.bytes,
                    {{{words, 1, box_rows / kUnitRows / parts * header_words},
                      {parts, words, parts},
                      {granules.headers(slabs), parts * words, granules.headers(step_slabs)}}},
                    Box::kWords);
}

bool has_aligned_rows(const Tensor<2>& out) {
  return reinterpret_cast<uintptr_t>(out.data) % 16 == 0 && out.size[1] % 8 == 0 &&
         (out.size[0] == 1 || out.stride[0] % 8 == 0);
}

CUtensorMap out_map(const Problem& problem, int box_tokens) {
  const int columns = kSlabColumns / (problem.gated() ? 2 : 1);
  return problem.quantizes() ? matrix_map(in_pairs(problem.out), columns / 2, box_tokens)
                             : matrix_map(problem.out, columns, box_tokens);
}

Activation activation_of(Gate gate) {
  constexpr float kGelu = -kLog2E * 1.5957691216057308f;  // 2 sqrt(2 / pi), as 1 + tanh(x) = 2 sigmoid(2x)
  return gate == Gate::kGeluTanh ? Activation{kGelu, 0.044715f * kGelu} : Activation{-kLog2E, 0};
}

// All that does not depend on the chip.
Params params_for(const Problem& problem, const Config& config, Range rows, int band_tokens, int step_slabs) {
  const int m = problem.x.size[0], k_steps = ceil_div(problem.operands.slabs(), step_slabs);
  Params params = {.config = config,
                   .group_shift = std::countr_zero<unsigned>(config.group()),
                   .tiles = DenseTiles::make(config, m, rows, band_tokens),
                   .m = m,
                   .n = problem.operands.n,
                   .fp16 = problem.dtype == Dtype::kFp16,
                   .gated = problem.gated(),
                   .constant_weight = problem.constant_weight,
                   .aligned_out = has_aligned_rows(problem.out),
                   .out = problem.out.data,
                   .out_stride = problem.out.stride[0],
                   .bias = problem.bias,
                   .out_scale = problem.out_scale,
                   .x_scale = problem.x_scale,
                   .weight_scale = problem.weight_scale,
                   .activation = activation_of(problem.gate),
                   .out_blocks = problem.out_blocks,
                   .packing = problem.packing};
  // Decided before the splits are trimmed, since a split config may have left no room for staging buffers.
  params.reduces = config.splits > 1 || !params.aligned_out;
  params.config.splits = lesser(config.splits, k_steps);
  params.steps = EvenParts::of(k_steps, params.config.splits);
  if (!params.reduces) params.out_map = out_map(problem, config.tile.box_tokens());
  return params;
}

void launch_rows(const Problem& problem, const Config& config, Range rows, Queue queue) {
  const int sms = sm_count(queue.device);
  const auto placement = Placement::of(config, problem.x.size[0], rows.size(), problem.operands.slabs(), sms);
  const Format& format = *format_for(problem.operands, config.tile);
  const TileShape room = config.tile.of_kernel();
  const int step_slabs = format.step_slabs(room);
  Params params = params_for(problem, config, rows, placement.band_tokens, step_slabs);
  const Footprint footprint = format.footprint(room);
  int shared_bytes = config.shared_bytes(footprint, params.reduces);
  const int with_whole_tile = shared_bytes - footprint.staging_bytes + room.rows * room.tokens * (params.gated ? 1 : 2);
  params.stages_whole_tile =
      !params.reduces && with_whole_tile <= (shared_bytes <= kHalfSmBytes ? kHalfSmBytes : kMaxSharedBytes);
  if (params.stages_whole_tile) shared_bytes = greater(shared_bytes, with_whole_tile);
  params.barriers = shared_bytes - kBarrierBytes;

  const int units = params.tiles.units();
  // As few clusters as finish in the same number of waves, so that all of them have the same amount to do.
  const int waves = params.reduces ? 1 : placement.waves;
  params.clusters = ceil_div(units, waves);
  // A CTA that leaves room for the next kernel's must not let it in early, or its first loads would compete with these
  // instead of following them. The others can be followed only as they exit, unless a long launch leaves a third of
  // the SMs idle: most of the next kernel would start on those, and be spread unevenly over the chip.
  const bool sparse =
      3 * params.clusters * config.cluster() < 2 * sms && params.steps.size * step_slabs >= kLongLaunchSteps;
  if (shared_bytes <= kHalfSmBytes) {
    params.release_lead = config.tile.tokens <= 32 ? 5 : 0;
  } else {
    params.release_lead = sparse ? 0 : params.steps.size + 1;
  }
  params.is_tail = rows.begin > 0;

  params.token_share = ceil_div(lesser(config.tile.tokens, params.m), config.token_sharers());
  params.x_map = matrix_map(problem.x, kSlabColumns, params.token_share);
  params.weight_map = format.weight_map(problem, config.tile.rows / config.weight_sharers(), step_slabs);
  if (problem.operands.is_packed()) params.header_map = header_map(problem, config.tile.rows, step_slabs);
  if (!params.reduces && config.tile != room) params.short_out_map = out_map(problem, 8);
  queue.early = !placement.in_order;
  format.launch(params, queue);
}

// The grid has a cluster for every unit, and the hardware deals them out.
void run_on_blackwell(const Problem& problem, Queue queue) {
  const int m = problem.x.size[0], n = problem.weight.size[0];
  const Config config = sm100::choose_config(m, n, problem.x.size[1], sm_count(queue.device));
  Params params = params_for(problem, config, {0, n}, kBandTokens, 1);
  params.clusters = params.tiles.units();
  params.cancels = !params.reduces && params.clusters > config.clusters_at_once(sm_count(queue.device));
  params.x_map = matrix_map(problem.x, kSlabColumns, config.tile.tokens / 2);
  params.weight_map = slab_weight_map(problem, config.tile.rows);
  with_element(problem.dtype, [&]<class Element>(Element) { launch_sm100<Element>(params, queue); });
}

}  // namespace

CUtensorMap slab_weight_map(const Problem& problem, int box_rows, int) {
  return problem.gated() ? gated_weight_map(problem.weight, box_rows)
                         : matrix_map(problem.weight, kSlabColumns, box_rows);
}

// With a gate, a unit of gate and one of up alternate.
CUtensorMap unit_weight_map(const Problem& problem, int box_rows, int step_slabs) {
  const int parts = problem.gated() ? 2 : 1, granule_words = problem.packing.granules.bytes / 8;
  const int64_t units = problem.weight.size[0] / parts, words = problem.operands.slabs() * int64_t{granule_words};
  return tensor_map(problem.weight.data,
                    {{{words, 1, step_slabs * granule_words},
                      {parts, units * words, parts},
                      {units, words, box_rows / kUnitRows / parts}}},
                    Box::kWords);
}

void run(const Problem& problem, Config config, Queue queue) {
  if (chip_of(queue.device) == Chip::kBlackwell) return run_on_blackwell(problem, queue);
  // A tile that moves back must still start on a unit.
  const int n = problem.weight.size[0] * (problem.operands.is_packed() ? kUnitRows : 1);
  int body = n;
  if (config.tail_tokens) {
    body = rows_in_full_waves(config, problem.x.size[0], n, sm_count(queue.device));
    // A tile of the tail would move back over rows of the body, and only one of the two may promote its sums.
    if (problem.x_scale.data && n - body < kTailRows) body = n;
  }
  if (body > 0) launch_rows(problem, config, {0, body}, queue);
  if (body < n) launch_rows(problem, tail_config(config, problem.operands), {body, n}, queue);
}

}  // namespace fastbackend::gemm
