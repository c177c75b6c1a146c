// Describes a call to the three stages of planning, and lays out the memory that they share.
//
// Each stage is plain C++ that a team runs: threads on the GPU, and one thread in the host tests.
// `team.each(n, body)` calls body(i) for i below n, in any order, and returns when all are done.
// Its other methods are atomic. `take` adds and `claim` fills an empty word, and those two return the old value.
#pragma once

#include "attention/attention.h"
#include "attention/plan/costs.h"

namespace fastbackend::attention {

// A path through the tree of prefixes has at most this many runs of shared keys.
constexpr int kLevels = 4;
constexpr int kMaxSharedItems = 4096;
constexpr int kMaxSlots = 32768;

// Keys that several requests have in common, after those of the levels above. It is filed under its first request.
struct Run {
  int begin;
  uint32_t end;
  uint32_t tokens;  // of all its requests
  int index;        // among the runs that were found
};

// The runs that one request is part of.
struct Path {
  int tokens;
  int limit;  // the keys that it could share
  int depth;
  int end;  // of its last run
  struct {
    int leader;
    int place;  // of the request's first token among the run's
  } levels[kLevels];
  int bucket;       // in the hash table while it looks for one more run, or -1
  uint32_t agreed;  // the first key that it does not have in common with that run's leader
};

struct RunName {
  int level, leader;
};

struct PrefixCounts {
  uint32_t runs;
  uint32_t candidates[kLevels + 1];  // nonzero if two requests met in the hash table
};

// What the planner knows of one request, or of one run.
struct alignas(16) Entry {
  int tiles, tokens;
  int shortest, longest;  // tiles, in steps
  int request;            // whose pages are read
  int first_token, seq_len;
  int first_key;  // earlier ones are left to runs
  int pieces;
  int first_piece;  // those of the runs above come before
  int first_slot, first_counter, first_merged;
  Kind kind;

  // Its tiles from the last, in as many as `most` bands that are ranked apart.
  FB_ANYWHERE int bands(int most) const { return lesser(shortest == longest ? 1 : most, tiles); }
};

// A batch of few waves ranks bands of an entry's tiles, and any other ranks whole entries.
constexpr int kBands = 8, kMostBandedEntries = 256;

struct Rank {
  int bucket;
  uint32_t first_item;
};

// What the planner leaves for the stage that writes the items.
struct Summary {
  int entries, bands;
  uint32_t items, streaming_items;
};

// The arrays of a list's buffer. Those of the prefixes are used only in the first list's.
struct Arrays {
  Member* members;
  MergedToken* merged;
  Entry* entries;
  Rank* ranks;  // [entry, band]
  Summary* summary;
  Sight* sights;
  PrefixCounts* counts;
  Path* paths;
  Run* runs;  // [level, leader]
  RunName* found;
  uint64_t* table;
};

struct Batch {
  Geometry geometry;
  Lengths lengths;
  Width width;
  TileShape shape;
  Packing packing;
  Costs costs;
  int workers;
  int max_pieces, max_slots;
  Signature signature;
  WorkList* list;
  Arrays arrays;
  int64_t list_bytes;

  static Batch make(const Geometry& geometry, Lengths lengths, const PlanMemory& memory, Width width, int workers) {
    const TileShape shape = geometry.tile(width);
    const bool hopper = geometry.chip == Chip::kHopper;
    if (!hopper || geometry.batch_invariant || geometry.requests < 2) lengths.block_table = {};
    // The last rows of the scratch are for each CTA to fold its segments in.
    const int rows = memory.rows(geometry) - geometry.batch_invariant * workers * shape.rows;
    Batch batch = {.geometry = geometry,
                   .lengths = lengths,
                   .width = width,
                   .shape = shape,
                   .packing = Packing::make(shape, geometry.heads / geometry.kv_heads),
                   .costs = Costs::of(shape, geometry.head_size, workers),
                   .workers = workers,
                   // Blackwell launches a CTA for each item that there could be.
                   .max_pieces = hopper ? kMaxPieces : lesser(kMaxPieces, rows / shape.rows),
                   .max_slots = clamp(rows / geometry.heads, 0, kMaxSlots),
                   .signature = memory.signature(geometry),
                   .list = memory.list(width)};
    batch.lay_out(memory);
    return batch;
  }

  FB_ANYWHERE bool can_share() const { return lengths.block_table.data; }
  FB_ANYWHERE bool can_merge_at_end() const { return geometry.chip == Chip::kHopper; }
  FB_ANYWHERE int packs() const { return geometry.kv_heads * packing.packs; }
  FB_ANYWHERE int table_size() const { return 2 * kLevels * geometry.requests; }

  // Rows of q past the last request are one more request, with no keys.
  FB_ANYWHERE int owners() const { return geometry.requests + 1; }

  // Leaves out those of runs.
  FB_ANYWHERE int64_t max_items() const {
    return int64_t{packs()} * (geometry.tokens / packing.tokens + owners()) + max_pieces + workers;
  }

  FB_ANYWHERE Range rows_of(int request) const { return lengths.rows_of(geometry, request); }
  FB_ANYWHERE int keys_of(int request) const { return lengths.keys_of(geometry, request); }

  // With so few rows, its items only wait for memory.
  FB_ANYWHERE bool streams(const Entry& entry) const { return entry.tokens * packing.heads <= 32; }

  // A run's rows see all of its keys, whatever the mask.
  FB_ANYWHERE bool is_masked(const Entry& entry) const { return geometry.listed && entry.kind != Kind::kShared; }

  FB_ANYWHERE RequestMask mask_of(const Entry& entry) const {
    return {geometry.band,
            lengths.mask,
            entry.request,
            {entry.first_token, entry.first_token + entry.tokens},
            entry.seq_len};
  }

  FB_ANYWHERE Run& run(RunName name) const { return arrays.runs[name.level * geometry.requests + name.leader]; }

  // Entries are the requests, the padding, and then the runs.
  FB_ANYWHERE Entry& entry_of_run(int request, int level) const {
    return arrays.entries[owners() + run({level, arrays.paths[request].levels[level].leader}).index];
  }

 private:
  // From the end of the buffer, so that the prefixes lie in one place whatever the width.
  void lay_out(const PlanMemory& memory) {
    const uintptr_t half = memory.work_bytes / 32 * 16, first = reinterpret_cast<uintptr_t>(memory.list(kNarrow));
    uintptr_t base = first, bytes = 0;
    const auto place = [&]<class T>(T*& array, int64_t count) {
      bytes += ceil_div<int64_t>(count * sizeof(T), 16) * 16;
      array = reinterpret_cast<T*>(base + half - bytes);
    };
    place(arrays.counts, 1);
    place(arrays.paths, geometry.requests);
    place(arrays.runs, kLevels * geometry.requests);
    place(arrays.found, geometry.requests);
    place(arrays.table, table_size());
    base = reinterpret_cast<uintptr_t>(list);
    place(arrays.members, max_slots);
    place(arrays.merged, max_slots / 2);
    place(arrays.entries, owners() + geometry.requests);
    place(arrays.ranks, greater(owners() + geometry.requests, kBands * kMostBandedEntries));
    place(arrays.summary, 1);
    place(arrays.sights, geometry.listed ? geometry.tokens : 0);
    const int64_t item_bytes = geometry.listed ? sizeof(ListedItem) : sizeof(Item);
    list_bytes = sizeof(WorkList) + (max_items() + kMaxSharedItems) * item_bytes + bytes;
  }
};

}  // namespace fastbackend::attention
