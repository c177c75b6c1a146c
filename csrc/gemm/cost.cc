// The constants are fitted to an H100, so as to make the first choice a good one rather than the times exact.
#include "gemm/cost.h"

#include <algorithm>
#include <cmath>

#include "common/launch.h"
#include "gemm/tile_order.h"

namespace fastbackend::gemm {
namespace {

// Nanoseconds of one step.
constexpr double kPerOutput = 0.0211;  // the MMAs, for each element of the tile
constexpr double kRoundTrip = 1360;    // of a stage, from empty to empty
constexpr double kPerL2Row = 0.0153;   // for all SMs together
// The chip runs at its power limit, so the MMAs take this much less if no other SM is at work.
constexpr double kIdleSpeedUp = 0.107;
// A factor on the MMAs of a group of four or more, which stalls as one.
constexpr double kLargeGroup = 1.05;
// The share of an operand's rows that reach L2 despite multicast. Two CTAs that share only their tokens gain nothing.
constexpr double kWeightsOfTwo = 0.699;
constexpr double kTokensOfSquare = 0.868;
constexpr double kTokensOfFour = 0.463;
constexpr double kSplitTraffic = 1.15;
// That share falls with this power of the number of clusters in a GPC that read the same rows.
struct Merging {
  double weights, tokens;
};
constexpr Merging kMergingInOrder = {0.354, 0.33}, kMergingByChance = {0.217, 0.271};
constexpr double kGpcSms = 16;
// Nanoseconds of the epilogue for each element of the tile.
constexpr double kStore = 0.0556;
constexpr double kReduce = 0.2;
// Microseconds of a launch.
constexpr double kStart = 0.971;
constexpr double kOverlappedStart = 0.429;
constexpr double kTailStart = 8.75;
constexpr double kInOrder = 0.441;
constexpr double kGroupMeets = 0.422;
constexpr double kPerWave = 0.182;
// Memory, and how much longer it takes if no SM is loading, and if several clusters read each weight.
constexpr double kBytesPerUs = 3.61e6;
constexpr double kIdleSms = 0.646;
constexpr double kReadAgain = 0.358;

// CTAs that take half of an SM sometimes land on the same one, which only a short kernel can afford.
constexpr int64_t kMostWeightsOnHalfSm = 32 << 20;
constexpr double kDoubledUp = 1.065;  // outside clusters

// The slowest of several limits decides, but a near second adds a little.
double soft_max(std::initializer_list<double> limits, double sharpness) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, sharpness);
  return std::pow(sum, 1 / sharpness);
}

// The rows of weights and tokens that one CTA's step fetches from L2.
double rows_from_l2(const Config& config, const TileOrder& order, bool in_order, double tokens) {
  const double neighbours = kGpcSms / config.cluster(), across = lesser<double>(order.band, neighbours);
  const double down = lesser<double>(neighbours / across, order.row_units);
  const Merging merging = in_order ? kMergingInOrder : kMergingByChance;
  const double weight_share = config.weight_sharers() > 1 ? kWeightsOfTwo : 1;
  const double token_share = config.token_sharers() == 4 ? kTokensOfFour : config.group() == 4 ? kTokensOfSquare : 1;
  return (config.tile.rows * weight_share / std::pow(across, merging.weights) +
          tokens * token_share / std::pow(down, merging.tokens)) *
         (config.splits > 1 ? kSplitTraffic : 1);
}

// Microseconds from a launch's start to its end.
double run_time(const Config& config, Sizes sizes) {
  const auto [m, n, k, sms] = sizes;
  const auto [rows, tokens] = config.tile;
  const Placement placement = Placement::of(config, m, n, k, sms);
  const TileOrder order = TileOrder::make(config, m, {0, n}, placement.band_tokens);
  const double clusters = 1.0 * order.row_units * order.token_units;
  const double waves = placement.waves, ctas = clusters * config.cluster() / waves;
  const double idle = 1 - ctas / sms, loaded = lesser(m, tokens);

  const double multiply =
      kPerOutput * rows * tokens * (config.group() >= 4 ? kLargeGroup : 1) * (1 - kIdleSpeedUp * idle);
  const double fetch = kPerL2Row * rows_from_l2(config, order, placement.in_order, loaded) * ctas;
  const double step = soft_max({multiply, fetch, kRoundTrip / config.stages}, 8);
  const double on_chip = waves * ceil_div(k, kSlabColumns * config.splits) * step / 1000;
  const double memory =
      2.0 * k * (n * (order.token_units > 1 ? 1 + kReadAgain : 1) + m) / kBytesPerUs * (1 + kIdleSms * idle);

  const double epilogue = rows * loaded * (config.splits > 1 ? kReduce : kStore) / 1000;
  return soft_max({on_chip, memory}, 5.82) + waves * epilogue + (waves - 1) * kPerWave +
         (placement.in_order ? kInOrder : 0) + (config.multicast ? kGroupMeets : 0);
}

bool is_worth_trying(const Config& config, bool half_sm, Sizes sizes) {
  const auto [m, n, k, sms] = sizes;
  const auto [rows, tokens] = config.tile;
  // Two CTAs of one kernel on an SM finish late, unless all that they load is under way at once.
  const bool doubles_up = half_sm && k <= kSlabColumns * config.stages * config.splits;
  const int64_t ctas = int64_t{ceil_div(n, rows)} * ceil_div(m, tokens) * config.splits;
  if ((config.splits > 1 || half_sm) && ctas > sms * (1 + doubles_up)) return false;
  if (half_sm && int64_t{n} * k > kMostWeightsOnHalfSm) return false;
  if ((config.weight_sharers() > 1 && m <= tokens) || (config.multicast && tokens < 48)) return false;
  return config.stages >= 4 && !config_problem(config);
}

using Estimates = std::vector<std::pair<double, Config>>;

void estimate(Config config, bool half_sm, Sizes sizes, Estimates& estimates) {
  const auto [m, n, k, sms] = sizes;
  const double crowding = half_sm && config.cluster() == 1 ? kDoubledUp : 1;
  const double whole = (half_sm ? kOverlappedStart : kStart) + crowding * run_time(config, sizes);
  estimates.emplace_back(whole, config);
  const int body = rows_in_full_waves(config, m, n, sms);
  if (m <= 128 || half_sm || config.splits > 1 || body == 0 || body == n) return;
  constexpr int kTailTokens[] = {64, 96, 112, 128};
  config.tail_tokens = kTailTokens[0];  // The body is placed alike before any tail.
  const double first = kStart + run_time(config, {m, body, k, sms}) + kTailStart;
  for (const int tokens : kTailTokens) {
    config.tail_tokens = tokens;
    const double both = first + run_time(tail_config(config), {m, n - body, k, sms});
    if (both < whole) estimates.emplace_back(both, config);
  }
}

}  // namespace

int max_stages(TileShape tile, int splits, bool half_sm) {
  Config config{tile, splits, kSharesNothing, kMaxStages};
  while (config.stages > 0 && config.shared_bytes(splits > 1) > (half_sm ? kHalfSmBytes : kMaxSharedBytes))
    --config.stages;
  return config.stages;
}

std::vector<TileShape> all_tiles() {
  std::vector<TileShape> tiles;
  for (const TileShape tile : kTileShapes) {
    if (tile.can_run_short()) tiles.push_back({tile.rows, tile.tokens - 8});
    tiles.push_back(tile);
  }
  return tiles;
}

std::vector<Config> ranked_configs(Sizes sizes) {
  Estimates estimates;
  for (const TileShape tile : all_tiles()) {
    if (tile.tokens >= sizes.m + clamp(sizes.m, 8, 32) || 4 * tile.tokens < lesser(sizes.m, 256)) continue;
    for (int splits = 1; splits <= kMaxCluster; ++splits) {
      for (const bool half_sm : {false, true}) {
        for (const int multicast : kMulticasts) {
          const Config config = {tile, splits, multicast, max_stages(tile, splits, half_sm)};
          if (is_worth_trying(config, half_sm, sizes)) estimate(config, half_sm, sizes, estimates);
        }
      }
    }
  }
  std::ranges::stable_sort(estimates, {}, &Estimates::value_type::first);
  std::vector<Config> configs;
  for (const auto& [time, config] : estimates) configs.push_back(config);
  return configs;
}

int deepened_stages(const Config& config, Sizes sizes) {
  const int64_t tiles = int64_t{ceil_div(sizes.n, config.tile.rows)} * ceil_div(sizes.m, config.tile.tokens);
  const bool holds_all = sizes.k <= kSlabColumns * config.stages * config.splits;
  const bool crowded = tiles > config.clusters_at_once(sizes.sms) * config.group();
  return holds_all || crowded ? config.stages : max_stages(config.tile, config.splits, false);
}

}  // namespace fastbackend::gemm
