// How a request's tiles are cut along the keys, and how long a batch then takes.
#pragma once

#include <climits>

#include "attention/plan/batch.h"

namespace fastbackend::attention {

FB_ANYWHERE Item whole_tile(const Batch& batch, const Entry& entry, int tile) {
  const int skipped = tile * batch.packing.tokens, step = batch.shape.keys;
  Item item = {.request = entry.request,
               .first_token = entry.first_token + skipped,
               .tokens = lesser(batch.packing.tokens, entry.tokens - skipped),
               .position = entry.kind == Kind::kShared ? entry.seq_len : entry.seq_len - entry.tokens + skipped,
               .seq_len = entry.seq_len};
  const Range keys = batch.is_masked(entry) ? batch.mask_of(entry).seen_by_some({skipped, skipped + item.tokens})
                                            : item.visible(batch.geometry.band);
  item.first_key = greater(entry.first_key, keys.begin / step * step);
  item.steps = greater(1, ceil_div(keys.end - item.first_key, step));
  return item;
}

// Those that some tile of the entry sees.
FB_ANYWHERE Range segments_of(const Batch& batch, const Entry& entry) {
  const int first = whole_tile(batch, entry, 0).first_key / kSegmentKeys;
  return {first, greater(first + 1, ceil_div(entry.seq_len, kSegmentKeys))};
}

FB_ANYWHERE int pieces_of(const Batch& batch, const Entry& entry, int limit) {
  if (entry.longest <= limit) return 1;
  return batch.geometry.batch_invariant ? segments_of(batch, entry).size() : ceil_div(entry.longest, limit);
}

constexpr int kTrials = 32;

// Trial i cuts the longest tile into 1, 2, ... 19 pieces, and then into ever more, up to 144.
FB_ANYWHERE int piece_limit(const Batch& batch, int longest, int trial) {
  const int beyond = greater(0, trial - 17), limit = ceil_div(longest, trial + 1 + beyond * beyond * 4 / 7);
  return batch.geometry.batch_invariant ? greater(limit, lesser(longest, kSegmentKeys / batch.shape.keys)) : limit;
}

// The totals that one limit on a piece's length leads to.
struct Trial {
  uint32_t items, pieces, slots;
  uint32_t most_pieces, most_rows;           // of a cut tile
  uint32_t big_items, big_steps, least_big;  // of pieces that are more than half of the limit
  uint32_t early_items;                      // small ones that stream, and so go out among the big ones

  FB_ANYWHERE static Trial empty() { return {.least_big = UINT_MAX}; }

  // Counts slots only for what the cuts add to those of sharing.
  FB_ANYWHERE void count(const Batch& batch, const Entry& entry, int limit) {
    const uint32_t cut = pieces_of(batch, entry, limit), tiles = entry.tiles * batch.packs();
    items += tiles * cut;
    if (cut > 1 && tiles > 0) {
      pieces += lesser<uint64_t>(uint64_t{tiles} * cut, kMaxPieces + 1);
      const bool has_slot = entry.kind == Kind::kShared || entry.first_key > 0;
      slots += lesser<uint64_t>(uint64_t{cut - has_slot} * entry.tokens, kMaxSlots + 1);
      most_pieces = greater(most_pieces, cut);
      most_rows = greater<uint32_t>(most_rows, lesser(entry.tokens * batch.packing.heads, 64));
    }
    const uint32_t least = cut > 1 ? ceil_div<uint32_t>(entry.shortest, cut) : entry.shortest;
    if (2 * least > static_cast<uint32_t>(limit) && tiles > 0) {
      big_items += tiles * cut;
      big_steps += tiles * entry.shortest;
      least_big = lesser(least_big, least);
    } else if (batch.width == kWide && batch.streams(entry)) {
      early_items += tiles * cut;
    }
  }

  template <class Team>
  FB_ANYWHERE void add_to(Trial& total, Team team) const {
    team.add(total.items, items), team.add(total.pieces, pieces), team.add(total.slots, slots);
    team.raise(total.most_pieces, most_pieces), team.raise(total.most_rows, most_rows);
    team.add(total.big_items, big_items), team.add(total.big_steps, big_steps), team.lower(total.least_big, least_big);
    team.add(total.early_items, early_items);
  }

  // The time is at least the total spread evenly, at least the longest piece, and at least the waves of big pieces.
  FB_ANYWHERE float item_time(const Batch& batch, uint32_t steps, int limit) const {
    const Costs& costs = batch.costs;
    const float workers = batch.workers, overhead = costs.item + (pieces ? costs.partial : 0);
    const float spread = (steps * costs.busy_step + items * costs.item + pieces * costs.partial) / workers;
    const float time = greater(spread, limit * costs.lone_step + overhead);
    if (big_items == 0) return time;
    // Small pieces run beside the big ones and take a share of the memory bus from them.
    const float crowding = (steps - big_steps) * (costs.busy_step - costs.lone_step) / workers;
    const int full_waves = (big_items - 1) / batch.workers;
    const float length = full_waves ? least_big : limit;
    const float last_step = greater(costs.lone_step, costs.busy_step * (big_items / workers - full_waves));
    const bool starts_late = full_waves == 0 && big_items + early_items > static_cast<uint32_t>(batch.workers);
    const float before = starts_late ? costs.busy_step + overhead : full_waves * (length * costs.busy_step + overhead);
    return greater(time, before + length * last_step + overhead + crowding);
  }

  FB_ANYWHERE float merge_by_last_time(const Batch& batch) const {
    const uint32_t passes = ceil_div<uint32_t>(most_rows * padded_head_size(batch.geometry.head_size), 512);
    return pieces ? batch.costs.partial + passes * ceil_div(most_pieces, 16u) * batch.costs.merge_round : 0;
  }

  FB_ANYWHERE float merge_at_end_time(const Batch& batch) const {
    const Costs& costs = batch.costs;
    return costs.meeting + ceil_div(most_pieces, 16u) * costs.merge_round +
           costs.shared_row * slots * batch.geometry.heads;
  }
};

}  // namespace fastbackend::attention
