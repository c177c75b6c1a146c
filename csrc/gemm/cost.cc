#include "gemm/cost.h"

#include <cmath>

#include "gemm/fitted.h"
#include "gemm/formats/format.h"
#include "gemm/launches.h"
#include "gemm/tiles/placement.h"

namespace fastbackend::gemm {
namespace {

constexpr double kGpcSms = 16;
constexpr int kTailTokens[] = {64, 96, 112, 128};
// Only a short kernel can afford two of its CTAs on one SM.
constexpr int64_t kMostWeightBytesOnHalfSm = 64 << 20;
// Past both of these, 16-bit tiles that walk all of K take up to 39% longer on half of an SM, which the fit misses.
constexpr int kMostUnsplitTokensOnHalfSm = 32;
constexpr int64_t kMostUnsplitWeightBytesOnHalfSm = 8 << 20;

// The slowest of several limits decides, but a near second adds a little.
double soft_max(double first, double second, double sharpness) {
  const double low = lesser(first, second), high = greater(first, second);
  return high * std::pow(1 + std::pow(low / high, sharpness), 1 / sharpness);
}

// The same with a sharpness of 8.
double soft_max(std::initializer_list<double> limits) {
  const auto square = [](double value) { return value * value; };
  double sum = 0;
  for (const double limit : limits) sum += square(square(square(limit)));
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

// The rows of weights and tokens that one CTA fetches from L2 for a slab. Each counts 128 bytes.
double rows_from_l2(const CostModel& model, const Config& config, const DenseTiles& tiles, bool in_order,
                    double weights, double tokens) {
  const double neighbours = kGpcSms / config.cluster(), across = lesser<double>(tiles.band, neighbours);
  const double down = lesser<double>(neighbours / across, tiles.row_units);
  const double weight_share = config.weight_sharers() > 1 ? model.weights_of_two : 1;
  const double token_share = config.token_sharers() == 4 ? model.tokens_of_four
                             : config.group() == 4       ? model.tokens_of_square
                                                         : 1;
  return (weights * weight_share / std::pow(across, in_order ? model.weights_in_order : model.weights_by_chance) +
          tokens * token_share / std::pow(down, in_order ? model.tokens_in_order : model.tokens_by_chance)) *
         (config.splits > 1 ? model.split_traffic : 1);
}

// Microseconds from the start of a launch for `n` weight rows to its end.
double run_time(const CostModel& model, const Config& config, const Sizes& sizes, int n) {
  const auto& [operands, m, sms] = sizes;
  const auto [rows, tokens] = config.tile;
  const Format* format = format_for(operands, config.tile);
  const Pace pace = model.paces[format - formats().data()];
  const Placement placement = Placement::of(config, m, n, operands.slabs(), sms);
  const DenseTiles tiles = DenseTiles::make(config, m, {0, n}, placement.band_tokens);
  const double clusters = 1.0 * tiles.row_units * tiles.token_units;
  const double waves = placement.waves, ctas = clusters * config.cluster() / waves;
  const double idle = 1 - ctas / sms, loaded = lesser(m, tokens);

  const double multiply = pace.multiply * model.per_sum * rows * tokens *
                          (config.group() >= 4 ? model.large_group : 1) * (1 - model.idle_speed_up * idle);
  const int warpgroups = format->footprint(config.tile.of_kernel()).multiply_warps / 4;
  const int slabs = step_slabs(config.tile, operands);
  const double share = operands.weight_share(), weights = share * rows;
  const double decode = operands.is_packed() * pace.decode * warpgroups;
  const double chain =
      pace.per_step / slabs + operands.is_packed() * pace.own_decode + pace.per_own_sum * rows * tokens / warpgroups;
  const double shared = model.per_shared_row * (64 * share * warpgroups + rows * tokens / 64 + weights + loaded);
  const double lines = operands.row_bytes() % kSlabRowBytes ? model.straddling : 1;
  const double fetch =
      lines * model.per_l2_row * rows_from_l2(model, config, tiles, placement.in_order, weights, loaded) * ctas;
  const double own_fetch = lines * model.per_own_row * (weights + loaded);
  const double step =
      soft_max({multiply, decode, chain, shared, fetch, own_fetch, model.round_trip / config.stages / slabs});
  const double on_chip = waves * ceil_div(operands.slabs(), slabs * config.splits) * slabs * step / 1000;
  const double memory = operands.row_bytes() * (share * n * (tiles.token_units > 1 ? 1 + model.read_again : 1) + m) /
                        model.bytes_per_us * (1 + model.idle_sms * idle);

  const double epilogue = pace.epilogue * rows * loaded * (config.splits > 1 ? model.reduce : model.store) / 1000;
  return soft_max(on_chip, memory, 5.82) + waves * epilogue + (waves - 1) * model.per_wave +
         (placement.in_order ? model.in_order : 0) + (config.multicast ? model.group_meets : 0) +
         (config.splits == kWideCluster ? model.wide_cluster : 0);
}

bool takes_half_sm(const Config& config, const Operands& operands) {
  return config.stages <= max_stages(config.tile, operands, config.splits, true);
}

bool is_light_enough_for_half_sm(const Config& config, const Operands& operands) {
  const bool heavy =
      operands.kind == Operands::kSixteenBits && config.splits == 1 && config.tile.tokens > kMostUnsplitTokensOnHalfSm;
  const double bytes = operands.weight_share() * operands.n * operands.row_bytes();
  return bytes <= (heavy ? kMostUnsplitWeightBytesOnHalfSm : kMostWeightBytesOnHalfSm);
}

bool is_worth_trying(const Config& config, bool half_sm, const Sizes& sizes) {
  const auto& [operands, m, sms] = sizes;
  const auto [rows, tokens] = config.tile;
  // Two CTAs of one kernel on an SM finish late, unless all that they load is under way at once.
  const bool doubles_up = half_sm && ring_holds_all(config, operands);
  const int64_t ctas = int64_t{ceil_div(operands.n, rows)} * ceil_div(m, tokens) * config.splits;
  if ((config.splits > 1 || half_sm) && ctas > sms * (1 + doubles_up)) return false;
  if (half_sm && !is_light_enough_for_half_sm(config, operands)) return false;
  if ((config.weight_sharers() > 1 && m <= tokens) || (config.multicast && tokens < 48)) return false;
  if (config.splits == kWideCluster && (sms < kSmsForWideCluster || operands.slabs() < 4 * kWideCluster)) return false;
  return config.stages >= 4;
}

const CostModel& fitted_for(const Sizes& sizes) { return sizes.operands.is_packed() ? kFittedPacked : kFitted; }

// Microseconds until a config's tail starts, which are the same whatever its tile. `body` is the rows before it.
double time_to_tail(const CostModel& model, const Config& config, const Sizes& sizes, int body) {
  return model.start + run_time(model, config, sizes, body) + model.tail_start;
}

double tail_time(const CostModel& model, const Config& config, const Sizes& sizes, int body) {
  return run_time(model, tail_config(config, sizes.operands), sizes, sizes.operands.n - body);
}

// Calls `use` with each config without a tail that is worth trying, and whether it takes half of an SM.
template <class Use>
void for_each_config(const Sizes& sizes, Use use) {
  const auto& [operands, m, sms] = sizes;
  for (const TileShape tile : all_tiles(operands)) {
    // Many narrow tiles pay only where wider ones cannot fill the chip, even with K split.
    const int64_t tiles = int64_t{ceil_div(operands.n, tile.rows)} * ceil_div(m, tile.tokens);
    if (tile.tokens >= m + clamp(m, 8, 32) + (operands.in_blocks() && m > 32 ? 32 : 0) ||
        (4 * tile.tokens < lesser(m, 256) && tiles * kMaxCluster > sms))
      continue;
    for (const int splits : {1, 2, 3, 4, 5, 6, 7, 8, kWideCluster}) {
      for (const bool half_sm : {false, true}) {
        if ((splits > 1 || half_sm) && tiles * splits > sms * (1 + half_sm)) continue;  // before any lookup
        const int stages = max_stages(tile, operands, splits, half_sm);
        for (const int multicast : kMulticasts) {
          const Config config = {tile, splits, multicast, stages};
          if (is_worth_trying(config, half_sm, sizes) && !config_problem(config, operands)) use(config, half_sm);
        }
      }
    }
  }
}

// Calls `use` with the estimate of `config`, and of each tail that improves on it. It may leave out those over `limit`.
template <class Use>
void estimate_with_tails(Config config, bool half_sm, const Sizes& sizes, double limit, Use use) {
  const CostModel& model = fitted_for(sizes);
  const int n = sizes.operands.n, body = rows_in_full_waves(config, sizes.m, n, sizes.sms);
  const double whole = estimate(model, config, sizes);
  use(whole, config);
  if (sizes.m <= 128 || half_sm || config.splits > 1 || body == 0 || body == n) return;
  config.tail_tokens = kTailTokens[0];
  const double before_tail = time_to_tail(model, config, sizes, body);
  if (before_tail >= lesser(whole, limit)) return;
  for (const int tokens : kTailTokens) {
    config.tail_tokens = tokens;
    if (config_problem(config, sizes.operands)) continue;
    const double both = before_tail + tail_time(model, config, sizes, body);
    if (both < whole) use(both, config);
  }
}

}  // namespace

double estimate(const CostModel& model, const Config& config, const Sizes& sizes) {
  const int n = sizes.operands.n;
  const int body = config.tail_tokens ? rows_in_full_waves(config, sizes.m, n, sizes.sms) : n;
  if (body > 0 && body < n) return time_to_tail(model, config, sizes, body) + tail_time(model, config, sizes, body);
  if (!takes_half_sm(config, sizes.operands)) return model.start + run_time(model, config, sizes, n);
  return model.overlapped_start + (config.cluster() == 1 ? model.doubled_up : 1) * run_time(model, config, sizes, n);
}

std::vector<Config> ranked_configs(const Sizes& sizes) {
  std::vector<std::pair<double, Config>> estimates;
  for_each_config(sizes, [&](const Config& config, bool half_sm) {
    estimate_with_tails(config, half_sm, sizes, INFINITY,
                        [&](double time, const Config& tried) { estimates.emplace_back(time, tried); });
  });
  std::ranges::stable_sort(estimates, {}, &std::pair<double, Config>::first);
  std::vector<Config> configs;
  for (const auto& [time, config] : estimates) configs.push_back(config);
  return configs;
}

Config likeliest_config(const Sizes& sizes) {
  std::pair<double, Config> best = {INFINITY, {}};
  for_each_config(sizes, [&](const Config& config, bool half_sm) {
    estimate_with_tails(config, half_sm, sizes, best.first, [&](double time, const Config& tried) {
      if (time < best.first) best = {time, tried};
    });
  });
  return best.second;
}

std::optional<Config> config_for_output_blocks(const Sizes& sizes) {
  const std::vector<Config> configs = ranked_configs(sizes);
  const auto fused =
      std::ranges::find_if(configs, [&](const Config& config) { return holds_output_blocks(config, sizes.operands); });
  if (fused == configs.end()) return std::nullopt;
  // It reads two bytes and writes one for every two weight rows.
  const double quantize = kFitted.start + 1.5 * sizes.m * sizes.operands.n / kFitted.bytes_per_us;
  if (estimate(kFitted, *fused, sizes) > estimate(kFitted, configs[0], sizes) + quantize) return std::nullopt;
  return *fused;
}

}  // namespace fastbackend::gemm
