// Runs the library's own planner and ticket counter on the host, for test_plans.py.
#include "attention/scheduler.h"
#include "host_planner.h"

using namespace fastbackend;
using namespace fastbackend::attention;

// Plans into `work`, then lets `ctas` CTAs take tickets in a random order, in two launches. Writes the items that the
// second launch served as rows of 17 integers, in ticket order, and returns their number or -1 if `work` is too small.
// `places` gets the first word of the list, the first merged token and their number.
extern "C" int served_items(const int* query_start, const int* seq_lens, int requests, int tokens, int heads,
                            int kv_heads, int head_size, int causal, int window, int wide, int blackwell, int invariant,
                            int ctas, void* work, int work_words, int scratch_floats, int* table, int columns,
                            int page_size, int seed, int* rows, int* places) {
  std::mt19937 random(seed);
  const Geometry geometry{requests,
                          tokens,
                          heads,
                          kv_heads,
                          head_size,
                          Band::make(causal, window),
                          blackwell ? Chip::kBlackwell : Chip::kHopper,
                          invariant != 0};
  const PlanMemory memory{work, int64_t{4} * work_words, nullptr, scratch_floats};
  const Tensor<2> block_table = {table, {requests, columns}, {columns, 1}};
  const Lengths lengths = {query_start, seq_lens, block_table, page_shift(block_table, page_size)};
  const Batch batch = Batch::make(geometry, lengths, memory, wide ? kWide : kNarrow, ctas);
  if (2 * batch.list_bytes + 32 > memory.work_bytes) return -1;
  plan_on_host(batch, Batch::make(geometry, lengths, memory, kNarrow, ctas), random);
  const Header& header = batch.list->header;
  places[0] = reinterpret_cast<int*>(batch.list) - static_cast<int*>(work);
  places[1] = header.first_merged, places[2] = header.merged_tokens;

  const TicketCounter tickets{header.count, ctas};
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
          item.first_slot, batch.max_slots, batch.shape.rows, int{item.counter}, static_cast<int>(item.kind),
          batch.shape.keys}) {
      *rows++ = field;
    }
  }
  return served.size();
}
