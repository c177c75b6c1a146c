// Runs the library's own planner, ticket counter and GEMM tile order on the host, for test_schedules.py.
#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "attention/batch.h"
#include "attention/scheduler.h"
#include "gemm/tile_order.h"

using namespace fastbackend;
using namespace fastbackend::attention;

namespace {

// Takes each phase's indices in a random order, as threads might.
struct ShuffledTeam {
  std::mt19937* random;

  template <class Body>
  void each(int count, Body body) const {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), *random);
    for (const int i : order) body(i);
  }

  void add(uint32_t& total, uint32_t value) const { total += value; }
  void raise(uint32_t& most, uint32_t value) const { most = std::max(most, value); }
  void lower(uint32_t& least, uint32_t value) const { least = std::min(least, value); }
};

}  // namespace

// Plans into `work`, then lets `ctas` CTAs take tickets in a random order, in two launches. Writes the items that the
// second launch served as rows of 14 integers, in ticket order, and returns their number or -1 if `work` is too small.
extern "C" int served_items(const int* query_start, const int* seq_lens, int requests, int tokens, int heads,
                            int kv_heads, int head_size, int causal, int window, int wide, int blackwell, int invariant,
                            int ctas, void* work, int work_words, int scratch_floats, int* rows) {
  std::mt19937 random(tokens);
  const Geometry geometry{requests,
                          tokens,
                          heads,
                          kv_heads,
                          head_size,
                          Mask::make(causal, window),
                          blackwell ? Chip::kBlackwell : Chip::kHopper,
                          invariant != 0};
  const PlanMemory memory{work, int64_t{4} * work_words, nullptr, scratch_floats};
  const Batch batch = make_batch(geometry, query_start, seq_lens, memory, wide ? kWide : kNarrow, ctas);
  if (2 * list_bytes(batch) + 32 > memory.work_bytes) return -1;
  PlannerState state;
  Planner(batch, state).run(ShuffledTeam{&random});

  const TicketCounter tickets{batch.list->count, ctas};
  const auto increment = [&](uint32_t last) {
    const uint32_t old = batch.list->next_ticket;
    batch.list->next_ticket = old >= last ? 0 : old + 1;
    return old;
  };
  std::vector<int> served;
  for (int launch = 0; launch < 2; ++launch) {
    served.clear();
    std::vector<int> held(ctas);
    std::iota(held.begin(), held.end(), 0);
    while (!held.empty()) {
      std::swap(held[random() % held.size()], held.back());
      if (held.back() >= tickets.count) {
        held.pop_back();
      } else {
        served.push_back(held.back());
        held.back() = tickets.next(increment);
      }
    }
  }
  std::sort(served.begin(), served.end());
  for (const int ticket : served) {
    const Item& item = batch.list->items()[ticket];
    for (const int field :
         {item.request, item.first_token, item.tokens, item.position, item.seq_len, item.first_key,
          item.first_key + item.steps * batch.shape.keys, item.kv_head * batch.packing.group + item.first_head,
          std::min(batch.packing.heads, batch.packing.group - item.first_head), item.pieces, item.piece,
          item.first_partial, batch.max_partials, batch.shape.rows}) {
      *rows++ = field;
    }
  }
  return served.size();
}

// Writes the first row and token of every tile of every unit, and returns the number of tiles.
extern "C" int gemm_tiles(int m, int n, int rows, int tokens, int multicast, int band_tokens, int* origins) {
  const gemm::Config config{{rows, tokens}, 1, multicast, 2};
  const auto order = gemm::TileOrder::make(config, m, {0, n}, band_tokens);
  for (int unit = 0; unit < order.units(); ++unit) {
    for (int member = 0; member < config.group(); ++member) {
      const auto [row, token] = order.origin(unit, member);
      *origins++ = row;
      *origins++ = token;
    }
  }
  return order.units() * config.group();
}
