#include "gemm/launches.h"

#include "gemm/formats/format.h"

namespace fastbackend::gemm {

std::vector<TileShape> all_tiles(const Operands& operands) {
  std::vector<TileShape> tiles;
  for (const Format& format : formats()) {
    for (const TileShape whole : format.tiles) {
      const TileShape short_one = {whole.rows, whole.tokens - 8};
      if (whole.can_run_short() && format_for(operands, short_one) == &format) tiles.push_back(short_one);
      if (format_for(operands, whole) == &format) tiles.push_back(whole);
    }
  }
  return tiles;
}

const char* config_problem(const Config& config, const Operands& operands) {
  const Format* format = format_for(operands, config.tile);
  if (!format) return "no kernel for these operands has a tile of these rows and tokens";
  if (config.tail_tokens && (config.splits != 1 || !format_for(operands, {kTailRows, config.tail_tokens}))) {
    return "tail must be 0, or with one split the tokens of a tile of 128 rows";
  }
  if (std::ranges::count(kMulticasts, config.multicast) == 0) return "multicast must be 0 to 4, or 6";
  const bool wide = config.splits == kWideCluster && config.multicast == kSharesNothing;
  if (config.splits < 1 || (config.splits > kMaxCluster / config.group() && !wide)) {
    return "splits must be from 1 to 8, divided by the CTAs that multicast, or 16 without multicast";
  }
  if (operands.invariant && config.splits > 1) return "splits must be 1 for batch invariance";
  if (config.stages < 2 || config.stages > kMaxStages) return "stages must be from 2 to 16";
  if (config.shared_bytes(format->footprint(config.tile.of_kernel()), config.splits > 1) > kMaxSharedBytes) {
    return "stages must fit in 227 KiB of shared memory";
  }
  return nullptr;
}

bool holds_output_blocks(const Config& config, const Operands& operands) {
  return config.splits == 1 && !config.tail_tokens && operands.n % OutputBlocks::kRows == 0 &&
         format_for(operands, config.tile)->holds_blocks(config.tile);
}

int max_stages(TileShape tile, const Operands& operands, int splits, bool half_sm) {
  const Format* format = format_for(operands, tile);
  if (!format) return 0;
  const Footprint footprint = format->footprint(tile.of_kernel());
  Config config{tile, splits, kSharesNothing, kMaxStages};
  while (config.stages > 0 && config.shared_bytes(footprint, splits > 1) > (half_sm ? kHalfSmBytes : kMaxSharedBytes)) {
    --config.stages;
  }
  return config.stages;
}

int step_slabs(TileShape tile, const Operands& operands) {
  return format_for(operands, tile)->step_slabs(tile.of_kernel());
}

bool ring_holds_all(const Config& config, const Operands& operands) {
  return operands.slabs() <= config.stages * step_slabs(config.tile, operands) * config.splits;
}

int deepened_stages(const Config& config, const Operands& operands, int m, int sms) {
  const int64_t tiles = int64_t{ceil_div(operands.n, config.tile.rows)} * ceil_div(m, config.tile.tokens);
  const bool holds_all = ring_holds_all(config, operands);
  const bool crowded = tiles > config.clusters_at_once(sms) * config.group();
  return holds_all || crowded ? config.stages : max_stages(config.tile, operands, config.splits, false);
}

Config tail_config(const Config& config, const Operands& operands) {
  const TileShape tile = {kTailRows, config.tail_tokens};
  return {tile, 1, kSharesNothing, max_stages(tile, operands, 1, false), config.tail_tokens};
}

}  // namespace fastbackend::gemm
