// The second stage of planning: decides whether sharing pays and how finely to cut, then gives each request and each
// run of shared keys its place in the list and in scratch memory. The time is linear in the requests.
//
// Entries go out longest first (LPT), to within a sixteenth of their length. Places are handed out by atomics, so ties
// fall by chance. That changes who computes a row and where it waits, but none of its bits.
#pragma once

#include <climits>

#include "attention/plan/trials.h"

namespace fastbackend::attention {

// Two kinds of entry, by the logarithm of their length.
constexpr int kOctaves = 2 * 24, kBucketsInOctave = 16;

struct PlannerState {
  struct {
    uint32_t saved_steps, items, slots, tokens;
  } sharing;
  bool backwards;  // some of query_start, so that requests overlap and could exceed the room. They get no items
  uint32_t steps, longest;
  uint32_t read_steps;  // whose keys come from memory
  uint32_t best;        // estimated time, then the trial's index in the low bits
  uint32_t members, slots, counters, merged_tokens;
  uint32_t octave_items[kOctaves], bucket_items[kOctaves * kBucketsInOctave];
  Trial trials[kTrials];
  Schedules schedules;
};

class Planner {
 public:
  FB_ANYWHERE Planner(const Batch& batch, PlannerState& state) : batch_(batch), arrays_(batch.arrays), state_(state) {}

  template <class Team>
  FB_ANYWHERE void run(Team team) {
    team.each(kMaxPieces / 2, [&](int i) { clear(i); });
    runs_ = batch_.can_share() ? arrays_.counts->runs : 0;
    if (runs_ > 0) team.each(batch_.geometry.requests, [&](int request) { weigh_sharing(team, request); });
    if (!sharing_pays()) runs_ = 0;

    const int entries = batch_.owners() + runs_;
    team.each(entries, [&](int i) { measure(team, i); });
    int trial = 0;
    // With many tiles for each SM, the last wave does not matter.
    if (state_.steps / batch_.workers < 8 * state_.longest) {
      team.each(lesser(entries, kStripes) * kTrials,
                [&](int i) { try_limit(team, i % kTrials, i / kTrials, entries); });
      team.each(kTrials, [&](int i) { team.lower(state_.best, score(i)); });
      trial = state_.best % kTrials;
    }
    limit_ = piece_limit(batch_, state_.longest, trial);
    cut_kind_ = merges_at_end(state_.trials[trial]) ? Kind::kMergedAtEnd : Kind::kMergedByLast;
    few_waves_ = state_.steps / batch_.workers < 3 * limit_ && entries <= kMostBandedEntries;
    const int bands = this->bands();
    team.each(entries * bands, [&](int i) {
      rank(team, arrays_.entries[i / bands], i % bands, arrays_.ranks[i]);
      if (i % bands == 0) cut(team, i / bands);
    });
    team.each(entries * bands, [&](int i) {
      if (Rank& rank = arrays_.ranks[i]; rank.bucket >= 0) rank.first_item += items_before(rank.bucket);
      if (i == 0) summarize(entries);
    });
  }

 private:
  static constexpr int kStripes = 32;

  FB_ANYWHERE void clear(int i) {
    static_assert(kOctaves * kBucketsInOctave <= kMaxPieces / 2);
    for (auto& counters : batch_.list->arrivals) counters[i] = 0;
    if (i < kTrials) state_.trials[i] = Trial::empty();
    for (int tick = i / kTrials; tick < kTicks; tick += kMaxPieces / 2 / kTrials)
      state_.schedules.items[tick][i % kTrials] = state_.schedules.ending[tick][i % kTrials] = 0;
    if (i < kOctaves) state_.octave_items[i] = 0;
    if (i < kOctaves * kBucketsInOctave) state_.bucket_items[i] = 0;
    if (i > 0) return;
    state_.sharing = {}, state_.backwards = false, state_.best = UINT_MAX;
    state_.steps = state_.read_steps = state_.longest = state_.members = state_.slots = state_.counters =
        state_.merged_tokens = 0;
  }

  FB_ANYWHERE int tiles_of(int tokens) const { return ceil_div(tokens, batch_.packing.tokens); }

  // A request is spared the steps of its runs, and a run's tiles take them instead.
  template <class Team>
  FB_ANYWHERE void weigh_sharing(Team team, int request) {
    const Path& path = arrays_.paths[request];
    uint32_t saved = path.end / batch_.shape.keys, items = 0;
    if (request < runs_) {
      const Run& run = batch_.run(arrays_.found[request]);
      items = tiles_of(run.tokens);
      saved -= items * ((run.end - run.begin) / batch_.shape.keys);
    }
    team.add(state_.sharing.saved_steps, saved);
    team.add(state_.sharing.items, items);
    team.add(state_.sharing.slots, path.depth ? path.tokens * (path.depth + 1) : 0);
    team.add(state_.sharing.tokens, path.depth ? path.tokens : 0);
  }

  FB_ANYWHERE bool sharing_pays() const {
    constexpr float kStepFromL2 = 750;  // at best, when many requests read the same keys
    const auto [saved_steps, tiles, slots, tokens] = state_.sharing;
    const Costs& costs = batch_.costs;
    const float items = 1.0f * tiles * batch_.packs();
    const float saved = 1.0f * static_cast<int>(saved_steps) * batch_.packs() * greater(costs.step, kStepFromL2);
    const float merge =
        costs.stored_row * batch_.shape.rows + costs.merge_at_end_time(tokens * batch_.geometry.heads, 2);
    return slots <= static_cast<uint32_t>(batch_.max_slots) && items <= kMaxSharedItems &&
           (saved - items * costs.item) / batch_.workers > merge;
  }

  template <class Team>
  FB_ANYWHERE void measure(Team team, int index) {
    Entry entry = {.shortest = 1, .longest = 1};
    if (index < batch_.owners()) {
      const Range rows = batch_.rows_of(index);
      entry.request = index, entry.first_token = rows.begin, entry.tokens = rows.size();
      entry.seq_len = batch_.keys_of(index);
      if (index > 0 && batch_.rows_of(index - 1).begin > rows.begin) state_.backwards = true;
      if (runs_ > 0 && index < batch_.geometry.requests) entry.first_key = arrays_.paths[index].end;
    } else {
      const RunName name = arrays_.found[index - batch_.owners()];
      const Run run = batch_.run(name);
      entry.kind = Kind::kShared, entry.request = name.leader, entry.tokens = run.tokens;
      entry.first_token = arrays_.members - batch_.list->members() + team.take(state_.members, run.tokens);
      entry.first_key = run.begin, entry.seq_len = run.end;
    }
    entry.tiles = tiles_of(entry.tokens);
    if (entry.tiles > 0) {
      const int first = whole_tile(batch_, entry, 0).steps, last = whole_tile(batch_, entry, entry.tiles - 1).steps;
      entry.shortest = lesser(first, last);
      entry.longest = greater(first, last);
      const int peak = batch_.is_masked(entry) ? batch_.mask_of(entry).last_chunk_end() : -1;
      if (peak >= 0)
        entry.longest = greater(entry.longest, whole_tile(batch_, entry, peak / batch_.packing.tokens).steps);
    }
    arrays_.entries[index] = entry;
    team.add(state_.steps, uint64_t{1} * entry.tiles * batch_.packs() * (entry.shortest + entry.longest) / 2);
    team.add(state_.read_steps, entry.tiles ? batch_.geometry.kv_heads * entry.longest : 0);
    team.raise(state_.longest, entry.longest);
  }

  template <class Team>
  FB_ANYWHERE void try_limit(Team team, int index, int stripe, int entries) {
    const int limit = piece_limit(batch_, state_.longest, index);
    Trial trial = Trial::empty();
    const auto schedule = [&](int ticks, uint32_t items) { team.add(state_.schedules.items[ticks][index], items); };
    for (int i = stripe; i < entries; i += kStripes) trial.count(batch_, arrays_.entries[i], limit, schedule);
    trial.add_to(state_.trials[index], team);
  }

  FB_ANYWHERE float merge_at_end_time(const Trial& trial) const {
    const int tokens = trial.tokens + (runs_ > 0 ? state_.sharing.tokens : 0);
    return batch_.costs.merge_at_end_time(tokens * batch_.geometry.heads, trial.most_pieces + (runs_ > 0));
  }

  FB_ANYWHERE bool merges_at_end(const Trial& trial) const {
    return runs_ > 0 || (batch_.can_merge_at_end() && merge_at_end_time(trial) < trial.merge_by_last_time(batch_));
  }

  FB_ANYWHERE uint32_t score(int index) {
    const Trial& trial = state_.trials[index];
    const uint32_t slots = trial.slots + (runs_ > 0 ? state_.sharing.slots : 0);
    if (trial.pieces > static_cast<uint32_t>(batch_.max_pieces) || slots > static_cast<uint32_t>(batch_.max_slots))
      return UINT_MAX;
    const float last = state_.schedules.finish(index, batch_.workers, trial.ticks()) *
                       tick_time(batch_, piece_limit(batch_, state_.longest, index));
    const float memory = state_.read_steps * batch_.costs.memory_step;
    const float time = time_under_both(greater(last, trial.mean_time(batch_, state_.steps)), memory) +
                       (merges_at_end(trial) ? merge_at_end_time(trial) : trial.merge_by_last_time(batch_));
    return static_cast<uint32_t>(lesser(time / 16, 1e8f)) * kTrials + index;
  }

  FB_ANYWHERE int bands() const { return few_waves_ ? kBands : 1; }

  // The longest pieces come first. In many waves, streaming entries have a ranking of their own.
  template <class Team>
  FB_ANYWHERE void rank(Team team, const Entry& entry, int band, Rank& rank) {
    rank.bucket = -1;
    if (band >= entry.bands(bands())) return;
    const Range tiles = EvenParts::of(entry.tiles, entry.bands(bands())).part(band);
    const int pieces = pieces_of(batch_, entry, limit_), items = tiles.size() * batch_.packs() * pieces;
    const bool streams = batch_.streams(entry);
    int length = entry.shortest + entry.longest, octave = 0;
    if (tiles.size() < entry.tiles) length = 2 * whole_tile(batch_, entry, entry.tiles - 1 - tiles.begin).steps;
    if (few_waves_ && streams && batch_.width == kWide) length += length / 4;
    for (length = ceil_div(length, pieces); length >= 2 * kBucketsInOctave; length /= 2) ++octave;
    const int bucket = (octave + (streams && !few_waves_) * kOctaves / 2) * kBucketsInOctave + length;
    rank = {bucket, team.take(state_.bucket_items[bucket], items)};
    team.add(state_.octave_items[bucket / kBucketsInOctave], items);
  }

  template <class Team>
  FB_ANYWHERE void cut(Team team, int index) {
    Entry& entry = arrays_.entries[index];
    const bool shared = index >= batch_.owners();
    const int pieces = entry.pieces = pieces_of(batch_, entry, limit_), tiles = entry.tiles * batch_.packs();
    const int depth = shared                ? arrays_.found[index - batch_.owners()].level
                      : entry.first_key > 0 ? arrays_.paths[index].depth
                                            : 0;
    int above = 0;
    for (int level = 0; level < depth; ++level)
      above += pieces_of(batch_, batch_.entry_of_run(entry.request, level), limit_);
    entry.first_piece = above;
    if (!shared && above + pieces > 1) {
      entry.kind = cut_kind_;
      entry.first_slot = team.take(state_.slots, entry.tokens * (above + pieces));
      if (cut_kind_ == Kind::kMergedAtEnd) entry.first_merged = team.take(state_.merged_tokens, entry.tokens);
      if (cut_kind_ == Kind::kMergedByLast) entry.first_counter = team.take(state_.counters, tiles);
    } else if (batch_.geometry.batch_invariant) {
      entry.kind = Kind::kFolded;
    }
  }

  FB_ANYWHERE uint32_t items_from(int octave) const {
    uint32_t items = 0;
    for (; octave < kOctaves; ++octave) items += state_.octave_items[octave];
    return items;
  }

  FB_ANYWHERE uint32_t items_before(int bucket) const {
    uint32_t items = items_from(bucket / kBucketsInOctave + 1);
    while (++bucket % kBucketsInOctave) items += state_.bucket_items[bucket];
    return items;
  }

  FB_ANYWHERE void summarize(int entries) const {
    WorkList& list = *batch_.list;
    *arrays_.summary =
        state_.backwards ? Summary{} : Summary{entries, bands(), items_from(0), items_from(kOctaves / 2)};
    list.header = {.count = static_cast<int>(arrays_.summary->items),
                   .signature = batch_.signature,
                   .merged_tokens = state_.backwards ? 0 : static_cast<int>(state_.merged_tokens),
                   .first_merged = static_cast<int>(arrays_.merged - list.merged()),
                   .first_sight = static_cast<int>(arrays_.sights - list.sights())};
    list.meetings[0] = {}, list.next_ticket = 0;
  }

  const Batch& batch_;
  const Arrays& arrays_;
  PlannerState& state_;
  // Every member of the team comes to the same values.
  int runs_, limit_;
  bool few_waves_;
  Kind cut_kind_;
};

}  // namespace fastbackend::attention
