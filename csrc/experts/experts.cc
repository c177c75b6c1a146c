#include <algorithm>
#include <limits>
#include <utility>

#include "experts/params.h"

namespace fastbackend::experts {
namespace {

// Where each buffer starts. `inner` is the gate's output, and `terms` what the sum adds up.
struct Workspace {
  int64_t bytes = 0;
  int64_t arrivals, bands, places, tokens, factors, x, x_scales, inner, rounded_inner, inner_scales, terms;

  Workspace(int64_t token_count, int k, int experts, int hidden, int inner_size, bool e4m3) {
    constexpr int kNarrowestTile = 8;
    const int64_t pairs = token_count * k;
    arrivals = take(8);
    bands = take(sizeof(gemm::Band) * gemm::GroupedTiles::entries_for(pairs, experts, kNarrowestTile));
    places = take(4 * pairs), tokens = take(4 * pairs), factors = take(4 * pairs);
    x = take(e4m3 * token_count * hidden), x_scales = take(e4m3 * 4 * token_count * ceil_div(hidden, kScaleBlock));
    rounded_inner = take(e4m3 * pairs * inner_size),
    inner_scales = take(e4m3 * 4 * pairs * ceil_div(inner_size, kScaleBlock));
    inner = take(2 * pairs * inner_size);
    terms = take(2 * pairs * hidden);
  }

 private:
  int64_t take(int64_t size) { return std::exchange(bytes, bytes + ceil_div<int64_t>(size, 256) * 256); }
};

// These are the dense maps, but that with a gate their rows run through the whole stack, and up lies half of an expert
// after gate.
CUtensorMap slab_map(const Stack& stack, bool gated, int box_rows) {
  const auto [data, size, stride] = stack.rows;
  const Dimension columns = {size[1], 1, kSlabColumns};
  if (!gated) return tensor_map(data, {{columns, {size[0], stride[0], box_rows}}});
  const int up = stack.operands.n / 2;
  return tensor_map(
      data, {{columns, {8, stride[0], 8}, {2, up * stride[0], 2}, {(size[0] - up) / 8, 8 * stride[0], box_rows / 16}}});
}

void map_units(gemm::Params& params, const Stack& stack, const Kernel& kernel) {
  const gemm::Granules& granules = stack.packing.granules;
  const int parts = params.gated ? 2 : 1, box = kernel.tile.rows / gemm::kUnitRows / parts,
            slabs = stack.operands.slabs();
  const int granule_words = granules.bytes / 8, header_words = granules.header_bytes / 8;
  const int64_t units = stack.rows.size[0], up = params.gated ? stack.operands.n / gemm::kUnitRows / 2 : 0;
  const int64_t words = int64_t{slabs} * granule_words;
  params.weight_map = tensor_map(
      stack.rows.data,
      {{{words, 1, kernel.step_slabs * granule_words}, {parts, up * words, parts}, {units - up, words, box}}},
      Box::kWords);
  params.header_map =
      tensor_map(static_cast<uint64_t*>(stack.rows.data) + units * words,
                 {{{(units - up) * header_words, 1, box * header_words},
                   {parts, up * header_words, parts},
                   {granules.headers(slabs), units * header_words, granules.headers(kernel.step_slabs)}}},
                 Box::kWords);
}

gemm::Activation slopes_of(Activation activation) {
  constexpr float kSilu = -1.4426950408889634f, kGelu = kSilu * 1.5957691216057308f;
  if (activation == Activation::kGeluTanh) return {kGelu, 0.044715f * kGelu};
  return {activation == Activation::kClampedSwiglu ? 1.702f * kSilu : kSilu, 0};
}

Rounding rounding_of(Dtype dtype, const Tensor<2>& from, void* values, float* scales) {
  const int columns = from.size[1], row_blocks = ceil_div(columns, kScaleBlock);
  return {from.data,
          from.stride[0],
          columns,
          row_blocks,
          static_cast<int>(from.size[0] * row_blocks),
          Divisor::of(row_blocks),
          dtype == Dtype::kFp16,
          values,
          scales};
}

// About as much as memory can deliver before the first product asks for any.
Prefetch prefetch_of(const Stack& stack, int pairs) {
  constexpr int kMostPairs = 64, kLeastBytes = 512;
  constexpr int64_t kBytes = 8 << 20;
  const bool packed = stack.operands.is_packed();
  const int rows = stack.operands.n / (packed ? gemm::kUnitRows : 1);
  const int64_t length =
      packed ? int64_t{stack.operands.slabs()} * stack.packing.granules.bytes : 2 * stack.rows.size[1];
  const int64_t all = pairs > kMostPairs ? 0 : lesser(int64_t{pairs} * rows, kBytes / kLeastBytes);
  if (all == 0) return {};
  return {static_cast<const char*>(stack.rows.data), packed ? length : 2 * stack.rows.stride[0], rows,
          static_cast<int>(all), static_cast<int>(lesser(length, kBytes / all / 256 * 256))};
}

// `params` has all that tells the two products apart, and x is in 16-bit elements.
void multiply(GroupedParams& params, const Layer& layer, const Stack& stack, const Tensor<2>& x, const Kernel& kernel,
              const Launch& launch, const SortParams& sorted, Queue queue) {
  gemm::Params& first = params.first;
  const int steps = ceil_div(stack.operands.slabs(), kernel.step_slabs);
  const int row_tiles = ceil_div(stack.operands.n, kernel.tile.rows);
  first.config = {kernel.tile, 1, gemm::kSharesNothing, kernel.stages(launch.half_sm)};
  const int shared_bytes = first.config.shared_bytes(kernel.footprint, false);
  first.barriers = shared_bytes - gemm::kBarrierBytes;
  first.steps = {steps};
  first.n = stack.operands.n;
  first.fp16 = layer.dtype == Dtype::kFp16;
  first.constant_weight = layer.constant_weight;
  first.bias = stack.bias;
  if (stack.operands.is_packed()) {
    map_units(first, stack, kernel);
  } else {
    first.weight_map = slab_map(stack, first.gated, kernel.tile.rows);
  }
  first.weight_scale = stack.scale;
  first.packing = stack.packing;
  params.tiles = {sorted.bands, sorted.entries, row_tiles, Divisor::of(row_tiles),
                  sorted.choices.pairs <= int64_t{layer.id_count} * kernel.tile.tokens};
  params.scale_stride = stack.scale_stride;
  // The experts share one list of escapes, but each has its own rows' factors.
  params.extra_stride = stack.operands.kind == gemm::Operands::kLossless ? 0 : 4 * first.n;
  params.bias_stride = stack.bias_stride;
  params.x = static_cast<const uint4*>(x.data);
  params.x_stride = x.stride[0] / 8, params.x_length = x.size[1] / 8;
  params.release_lead = lesser(steps - 1, 4);
  // With more steps than stages, the first warpgroup cannot lap the second.
  params.staggers = steps > first.config.stages + 2;
  params.in_boxes = !params.tokens && kernel.tile.tokens > kBoxTokens;
  if (params.in_boxes)
    first.x_map = tensor_map(x.data, {{{x.size[1], 1, kSlabColumns}, {x.size[0], x.stride[0], kBoxTokens}}});
  kernel.launch(params, {lesser(launch.ctas, sorted.entries * row_tiles), kernel.footprint.threads(), shared_bytes},
                queue);
}

}  // namespace

int Kernel::stages(bool half_sm) const {
  const int room = (half_sm ? gemm::kHalfSmBytes : kMaxSharedBytes) - gemm::kBarrierBytes - footprint.staging_bytes;
  return lesser(room / footprint.stage_bytes, gemm::kMaxStages);
}

// Each scheduler has 512 registers for a lane, and may get the most warps of both.
bool Kernel::fits_twice() const {
  return stages(true) >= 3 && 2 * ceil_div(footprint.threads(), 128) * footprint.registers <= 512;
}

std::span<const Kernel> kernels() {
  static const auto all = [] {
    std::vector<Kernel> all;
    for (const auto format : {sixteen_bits, e4m3_blocks, lossless, int4_symmetric, int4_zeros, fp4}) {
      std::ranges::copy(format(), std::back_inserter(all));
    }
    return all;
  }();
  return all;
}

const Kernel* kernel_for(const gemm::Operands& operands, gemm::TileShape tile) {
  const auto runs = [&](const Kernel& kernel) { return kernel.tile == tile && kernel.takes(operands, tile); };
  const auto found = std::ranges::find_if(kernels(), runs);
  return found == kernels().end() ? nullptr : &*found;
}

int64_t workspace_bytes(int tokens, int k, int experts, int hidden, int inner, bool e4m3) {
  return Workspace(tokens, k, experts, hidden, inner, e4m3).bytes;
}

void run(const Layer& layer, const Config& config, void* workspace, Queue queue) {
  const int tokens = layer.x.size[0], pairs = tokens * layer.k, hidden = layer.x.size[1],
            inner_size = layer.w2.operands.k;
  const bool e4m3 = layer.w13.is_e4m3(), clamps = layer.activation == Activation::kClampedSwiglu;
  const Workspace offsets(tokens, layer.k, layer.experts, hidden, inner_size, e4m3);
  const auto at = [&]<class T>(T, int64_t offset) {
    return reinterpret_cast<T*>(static_cast<char*>(workspace) + offset);
  };
  const Kernel& up_kernel = *kernel_for(layer.w13.operands, {config.up.rows, config.tokens});
  const Kernel& down_kernel = *kernel_for(layer.w2.operands, {config.down.rows, config.tokens});

  const bool sorts = config.tokens != kUnsortedWidth;
  const Choices choices = {layer.ids, layer.expert_map, pairs, layer.id_count, layer.experts};
  SortParams sorted = {.choices = choices,
                       .weights = layer.weights,
                       .by_k = Divisor::of(layer.k),
                       .tile_tokens = config.tokens,
                       .entries = sorts ? gemm::GroupedTiles::entries_for(pairs, layer.experts, config.tokens) : pairs,
                       .by_tile_tokens = Divisor::of(config.tokens),
                       .bands = at(gemm::Band{}, offsets.bands),
                       .places = at(int{}, offsets.places),
                       .tokens = at(int{}, offsets.tokens),
                       .factors = layer.weight_input ? at(float{}, offsets.factors) : nullptr,
                       .arrivals = at(uint32_t{}, offsets.arrivals)};
  Tensor<2> x = layer.x, inner = {at(char{}, offsets.inner), {pairs, inner_size}, {inner_size, 1}};
  GroupedParams up = {.first = {.gated = true, .out = inner.data, .activation = slopes_of(layer.activation)},
                      .out_row_bytes = 2 * inner_size,
                      .tokens = sorted.tokens,
                      .factors = sorts || !layer.weight_input ? sorted.factors : layer.weights,
                      .choices = choices,
                      .by_row_pairs = sorted.by_k,
                      .limit = clamps ? 7 : std::numeric_limits<float>::infinity(),
                      .up_offset = clamps ? 1.0f : 0.0f,
                      .arrivals = sorted.arrivals,
                      .sum = {.places = sorted.places}};
  GroupedParams down = {.first = {.out = at(char{}, offsets.terms)},
                        .out_row_bytes = 2 * hidden,
                        .choices = choices,
                        .by_row_pairs = Divisor::of(1),
                        .sorted_long_ago = true,
                        .arrivals = sorted.arrivals + 1,
                        .sum = {layer.out.data, layer.out.stride[0], tokens, layer.k, sorted.places,
                                layer.weight_input ? nullptr : layer.weights}};
  if (e4m3 && sorts) {
    const auto read_by = [](GroupedParams& product, const Rounding& rounding, int rows) {
      product.first.x_scale = {rounding.scales, 0, rounding.row_blocks, 1};
      return in_pairs(Tensor<2>{rounding.values, {rows, rounding.columns}, {rounding.columns, 1}});
    };
    sorted.rounding = rounding_of(layer.dtype, x, at(char{}, offsets.x), at(float{}, offsets.x_scales));
    up.rounding = rounding_of(layer.dtype, inner, at(char{}, offsets.rounded_inner), at(float{}, offsets.inner_scales));
    x = read_by(up, sorted.rounding, tokens), inner = read_by(down, up.rounding, pairs);
    if (up_kernel.quantizes) {
      up.first.out = inner.data, up.out_row_bytes = inner_size;
      up.first.out_blocks = {up.rounding.scales, up.rounding.row_blocks, 1};
      up.rounding = {};
    }
  }
  if (sorts) {
    sorted.prefetch = prefetch_of(layer.w13, pairs);
    sort(sorted, queue);
  }
  multiply(up, layer, layer.w13, x, up_kernel, config.up, sorted, queue);
  multiply(down, layer, layer.w2, inner, down_kernel, config.down, sorted, queue);
}

}  // namespace fastbackend::experts
