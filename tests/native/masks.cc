// Plans a masked batch on the host and follows its items as the kernel does, for test_masks.py.
#include "host_planner.h"

using namespace fastbackend;
using namespace fastbackend::attention;

// Adds one to seen[token, key] whenever the first head of that token takes in that key. `totals` gets the steps, the
// masked ones and the shared items. Returns how many keys were taken in but never loaded, or -1 if `work` is too small.
extern "C" int seen_keys(const int* query_start, const int* seq_lens, int requests, int tokens, int heads,
                         int head_size, int window, int chunk, int* ranges, int range_count, const uint64_t* tree,
                         int wide, int invariant, int ctas, void* work, int work_words, int scratch_floats, int* table,
                         int columns, uint8_t* seen, int keys, int* totals) {
  const Geometry geometry{requests,      tokens,         heads, 1, head_size, Band::make(true, window),
                          Chip::kHopper, invariant != 0, true};
  const PlanMemory memory{work, int64_t{4} * work_words, nullptr, scratch_floats};
  const Mask mask = {chunk ? chunk : kUnbounded, {ranges, {requests, range_count, 2}, {2 * range_count, 2, 1}}, tree};
  const Lengths lengths = {query_start, seq_lens, {table, {requests, columns}, {columns, 1}}, 4, mask};
  const Batch batch = Batch::make(geometry, lengths, memory, wide ? kWide : kNarrow, ctas);
  if (2 * batch.list_bytes + 32 > memory.work_bytes) return -1;
  std::mt19937 random;
  plan_on_host(batch, Batch::make(geometry, lengths, memory, kNarrow, ctas), random);

  WorkList& list = *batch.list;
  const int step = batch.shape.keys;
  int unloaded = 0;
  for (int ticket = 0; ticket < list.header.count; ++ticket) {
    const ListedItem& item = list.items<ListedItem>()[ticket];
    if (item.first_head > 0) continue;
    const bool shared = item.kind == Kind::kShared;
    const Range stored = item.stored(geometry.band);
    totals[0] += item.steps, totals[2] += shared;
    for (int first = item.first_key; first < item.first_key + item.steps * step; first += step) {
      const bool masked = first < item.common.begin || first + step > item.common.end;
      totals[1] += masked;
      for (int row = 0; row < item.tokens; ++row) {
        const int token = shared ? list.members()[item.first_token + row].token : item.first_token + row;
        const Sight sight = shared ? Sight{{0, item.seq_len}} : list.sights()[list.header.first_sight + token];
        for (int key = first; key < first + step; ++key) {
          const int word = key / 32 * 32 + key % 8 / 2 * 2;  // as the thread that holds this key has it
          if (masked && sight.hidden_from(word, item.seq_len) >> (key - word) & 1) continue;
          key < stored.begin || key >= stored.end ? ++unloaded : ++seen[int64_t{token} * keys + key];
        }
      }
    }
  }
  return unloaded;
}
