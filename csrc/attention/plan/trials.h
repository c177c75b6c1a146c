// How long a batch would take with each of several limits on the length of a piece.
#pragma once

#include <cmath>

#include "attention/plan/cuts.h"

namespace fastbackend::attention {

constexpr int kTrials = 32;

// Trial i cuts the longest tile into 1, 2, ... 19 pieces, and then into ever more, up to 144.
FB_ANYWHERE int piece_limit(const Batch& batch, int longest, int trial) {
  const int beyond = greater(0, trial - 17), limit = ceil_div(longest, trial + 1 + beyond * beyond * 4 / 7);
  return batch.geometry.batch_invariant ? greater(limit, lesser(longest, kSegmentKeys / batch.shape.keys)) : limit;
}

// A trial measures its items in ticks, of which its longest has up to 63. Those under 8 are taken to fill any gap.
constexpr int kTicks = 64, kLeastTicks = 8;

FB_ANYWHERE float tick_time(const Batch& batch, int limit) {
  return batch.costs.item_time(limit, batch.shape.rows) / (kTicks - 1);
}

// Hands each trial's items to the workers, longest first, as the kernel would. Trials lie side by side, since
// neighbouring threads run them.
struct Schedules {
  uint32_t items[kTicks][kTrials];   // by their ticks
  uint16_t ending[kTicks][kTrials];  // workers, by the tick at which they are free, modulo kTicks

  // The tick at which the last item ends. A long schedule is cut short, since its end is then near the mean.
  FB_ANYWHERE int finish(int trial, int workers, Range ticks) {
    constexpr int kMostMoves = 64;
    uint64_t ends = 1;  // bit i says that some workers are free at now + i
    int now = 0, last = 0, free = workers, length = ticks.end;
    for (uint32_t moves = 0, left = 0; moves < kMostMoves && (left > 0 || length > ticks.begin);) {
      if (left == 0) {
        left = items[--length][trial];
        continue;
      }
      if (free == 0) {
        const int wait = trailing_zeros(ends - 1);
        now += wait, ends >>= wait;
        free = ending[now % kTicks][trial], ending[now % kTicks][trial] = 0;
      }
      const int started = lesser<uint32_t>(left, free);
      left -= started, free -= started, ++moves;
      ending[(now + length) % kTicks][trial] += started;
      ends |= uint64_t{1} << length, last = greater(last, now + length);
    }
    return last;
  }
};

// The totals that one limit leads to.
struct Trial {
  uint32_t items, pieces, slots, tokens;  // the last are those that are cut
  uint32_t most_pieces, most_rows;        // of a cut tile
  uint32_t least_ticks, most_ticks;       // of the items in its schedule

  FB_ANYWHERE static Trial empty() { return {.least_ticks = kTicks}; }

  // Counts slots only for what the cuts add to those of sharing. `schedule(ticks, items)` gets the entry's items.
  template <class Schedule>
  FB_ANYWHERE void count(const Batch& batch, const Entry& entry, int limit, Schedule schedule) {
    const uint32_t cut = pieces_of(batch, entry, limit), tiles = entry.tiles * batch.packs();
    const int rows = lesser(entry.tokens, batch.packing.tokens) * batch.packing.heads;
    const bool has_slot = entry.kind == Kind::kShared || entry.first_key > 0;
    items += tiles * cut;
    if (cut > 1 && tiles > 0) {
      pieces += lesser<uint64_t>(uint64_t{tiles} * cut, kMaxPieces + 1);
      slots += lesser<uint64_t>(uint64_t{cut - has_slot} * entry.tokens, kMaxSlots + 1);
      tokens += has_slot ? 0 : entry.tokens;
      most_pieces = greater(most_pieces, cut), most_rows = greater<uint32_t>(most_rows, lesser(rows, 64));
    }
    const float per_tick = 1 / tick_time(batch, limit);
    const auto add = [&](int steps, uint32_t count) {
      const float time = batch.costs.item_time(greater(1, steps), cut > 1 || has_slot ? rows : 0);
      const uint32_t ticks = lesser(time * per_tick + 0.5f, kTicks - 1.0f);
      if (ticks < kLeastTicks || count == 0) return;
      least_ticks = lesser(least_ticks, ticks), most_ticks = greater(most_ticks, ticks);
      schedule(ticks, count);
    };
    // The tiles are taken to shorten evenly, but the first band is as long as its first tile.
    for (int band = 0, bands = entry.bands(kBands); band < bands; ++band) {
      const Range part = EvenParts::of(entry.tiles, bands).part(band);
      const float place = band == 0 ? 0 : (part.begin + part.end - 1) / (2.0f * (entry.tiles - 1));
      const EvenParts steps = EvenParts::of(entry.longest - (entry.longest - entry.shortest) * place + 0.5f, cut);
      add(steps.size + 1, part.size() * batch.packs() * steps.longer);
      add(steps.size, part.size() * batch.packs() * (cut - steps.longer));
    }
  }

  template <class Team>
  FB_ANYWHERE void add_to(Trial& total, Team team) const {
    team.add(total.items, items), team.add(total.pieces, pieces);
    team.add(total.slots, slots), team.add(total.tokens, tokens);
    team.raise(total.most_pieces, most_pieces), team.raise(total.most_rows, most_rows);
    team.lower(total.least_ticks, least_ticks), team.raise(total.most_ticks, most_ticks);
  }

  FB_ANYWHERE Range ticks() const { return {static_cast<int>(least_ticks), static_cast<int>(most_ticks) + 1}; }

  // If the workers all ended together.
  FB_ANYWHERE float mean_time(const Batch& batch, uint32_t steps) const {
    const Costs& costs = batch.costs;
    return (steps * costs.step + items * costs.item + costs.stored_row * slots * batch.geometry.heads) / batch.workers;
  }

  FB_ANYWHERE float merge_by_last_time(const Batch& batch) const {
    return pieces ? batch.costs.merge_by_last_time(most_rows, most_pieces) : 0;
  }
};

// Workers that read at once slow each other well before the memory bus is full.
FB_ANYWHERE float time_under_both(float workers, float memory) {
  return sqrtf(hypotf(workers * workers, memory * memory));
}

}  // namespace fastbackend::attention
