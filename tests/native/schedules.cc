// Runs the library's own GEMM tile order on the host, for test_schedules.py.
#include "gemm/tiles/dense.h"

using namespace fastbackend;

// Writes the first row and token of every tile of every unit, and returns the number of tiles.
extern "C" int gemm_tiles(int m, int n, int rows, int tokens, int multicast, int band_tokens, int* origins) {
  const gemm::Config config{{rows, tokens}, 1, multicast, 2};
  const auto order = gemm::DenseTiles::make(config, m, {0, n}, band_tokens);
  for (int unit = 0; unit < order.units(); ++unit) {
    for (int member = 0; member < config.group(); ++member) {
      const auto [row, token, token_end] = order.origin(unit, member);
      *origins++ = row;
      *origins++ = token;
    }
  }
  return order.units() * config.group();
}
