// The constants are fitted to an H100, so as to make the first choice a good one rather than the times exact.
#include "gemm/cost.h"

#include <algorithm>
#include <cmath>

#include "common/launch.h"
#include "gemm/tile_order.h"

namespace fastbackend::gemm {
namespace {

// Nanoseconds of one step.
constexpr double kPerOutput = 0.0214;  // the MMAs, for each element of the tile
constexpr double kRoundTrip = 1340;    // of a stage, from empty to empty
constexpr double kPerL2Row = 0.0141;   // for all SMs together
// The chip runs at its power limit, so the MMAs take this much less if no other SM is at work.
constexpr double kIdleSpeedUp = 0.25;
// Factors on the MMAs. More warpgroups hide more of each other's waits, and a large group stalls as one.
constexpr double kOneWarpgroup = 1.06;
constexpr double kFourWarpgroups = 0.98;
constexpr double kLargeGroup = 1.04;
// The share of an operand's rows that reach L2. Without multicast, some loads of neighbouring SMs merge on the way.
constexpr double kMerged = 0.5;
constexpr double kMergedInCluster = 0.89;
constexpr double kTokensOfTwo = 0.817;
constexpr double kTokensOfFour = 0.445;
constexpr double kWeightsOfTwo = 0.639;
// Nanoseconds of the epilogue for each element of the tile.
constexpr double kStore = 0.0324;
constexpr double kReduce = 0.19;
// Microseconds of a launch.
constexpr double kStart = 1.66;
constexpr double kOverlappedStart = 1.18;
constexpr double kTailStart = 5.17;
constexpr double kPerClusterCta = 0.0391;
constexpr double kPerWave = 0.323;
// Memory, and how much longer it takes if no SM is loading, and if several clusters read each weight.
constexpr double kBytesPerUs = 3.51e6;
constexpr double kIdleSms = 0.35;
constexpr double kReadAgain = 0.134;

// CTAs that take half of an SM sometimes land on the same one, which only a short kernel can afford.
constexpr int64_t kMostWeightsOnHalfSm = 32 << 20;

// The slowest of several limits decides, but a near second adds a little.
double soft_max(std::initializer_list<double> limits, double sharpness) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, sharpness);
  return std::pow(sum, 1 / sharpness);
}

// Microseconds from a launch's start to its end.
double run_time(const Config& config, Sizes sizes) {
  const auto [m, n, k, sms] = sizes;
  const auto [rows, tokens] = config.tile;
  const int token_units = ceil_div(m, tokens * config.weight_sharers());
  const double clusters = 1.0 * ceil_div(n, rows * config.token_sharers()) * token_units;
  const double waves = std::ceil(clusters / config.clusters_at_once(sms)), ctas = clusters * config.cluster() / waves;
  const double idle = 1 - ctas / sms, loaded = lesser(m, tokens);

  const double token_share = config.token_sharers() == 4   ? kTokensOfFour
                             : config.token_sharers() == 2 ? kTokensOfTwo
                             : config.cluster() > 1        ? kMergedInCluster
                                                           : kMerged;
  const double fetched = rows * (config.weight_sharers() > 1 ? kWeightsOfTwo : 1) + loaded * token_share;
  const double stalls = (rows == 64    ? kOneWarpgroup
                         : rows == 256 ? kFourWarpgroups
                                       : 1) *
                        (config.token_sharers() == 4 ? kLargeGroup : 1);
  const double multiply = kPerOutput * rows * tokens * stalls * (1 - kIdleSpeedUp * idle);
  const double step = soft_max({multiply, kPerL2Row * fetched * ctas, kRoundTrip / config.stages}, 8);
  const double on_chip = waves * ceil_div(k, kSlabColumns * config.splits) * step / 1000;
  const double memory =
      2.0 * k * (n * (token_units > 1 ? 1 + kReadAgain : 1) + m) / kBytesPerUs * (1 + kIdleSms * idle);

  const double epilogue = rows * loaded * (config.splits > 1 ? kReduce : kStore) / 1000;
  return soft_max({on_chip, memory}, 3.74) + waves * epilogue + (waves - 1) * kPerWave +
         config.cluster() * kPerClusterCta;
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
  const double whole = (half_sm ? kOverlappedStart : kStart) + run_time(config, sizes);
  estimates.emplace_back(whole, config);
  const int body = rows_in_full_waves(config, m, n, sms);
  if (m <= 128 || half_sm || config.splits > 1 || body == 0 || body == n) return;
  const double first = kStart + run_time(config, {m, body, k, sms}) + kTailStart;
  for (const int tokens : {64, 96, 112, 128}) {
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
