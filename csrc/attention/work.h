// The work items of an attention call: what the planner writes and the kernels read.
#pragma once

#include "common/math.h"
#include "common/tensor.h"

namespace fastbackend::attention {

// Larger than any distance between a query and a key, and safe to add to a position.
constexpr int kUnbounded = 1 << 30;
constexpr int kMaxKeys = 1 << 29;
constexpr int kMaxRequests = 16384;
constexpr int kMaxPieces = 2048;  // of all the tiles that are cut

// Under batch invariance, every row is summed in segments of this many keys, counted from the first.
constexpr int kSegmentKeys = 2048;

// Blackwell's tensor memory has no room for wider heads beside the scores.
constexpr int max_head_size(Chip chip) { return chip == Chip::kBlackwell ? 128 : 256; }

// A query at position p sees the keys from p - before to p + after.
struct Band {
  int before, after;

  static Band make(bool causal, int window) {
    const int reach = window > 0 ? lesser(window - 1, kUnbounded) : kUnbounded;
    return {reach, causal ? 0 : reach};
  }
};

constexpr int kMaxTreeTokens = 64;

// The keys that one query sees, under a mask that is more than a band.
struct alignas(16) Sight {
  Range keys;
  uint64_t hidden;  // among the last 64 of them, with the last in the highest bit

  // Bit i says that `key + i` is not seen, or is not below `limit`.
  FB_ANYWHERE uint32_t hidden_from(int key, int limit) const {
    const auto low_bits = [](int count) { return static_cast<uint32_t>((uint64_t{1} << clamp(count, 0, 32)) - 1); };
    const int shift = key - (keys.end - kMaxTreeTokens);
    const uint32_t listed = shift < 0 ? hidden << lesser(-shift, 32) : hidden >> lesser(shift, 63);
    return low_bits(keys.begin - key) | listed | ~low_bits(lesser(keys.end, limit) - key);
  }
};

// Narrow tiles are for batches of short queries, which only wait for memory. Wide tiles keep the tensor cores busy.
enum Width { kNarrow, kWide };

struct TileShape {
  int rows;  // pairs of a token and a head
  int keys;  // in one step
};

FB_ANYWHERE constexpr int padded_head_size(int head_size) {
  return head_size <= 64 ? 64 : head_size <= 128 ? 128 : 256;
}

FB_ANYWHERE constexpr TileShape tile_shape(Width width, int head_size, Chip chip = Chip::kHopper) {
  if (chip == Chip::kBlackwell) return {width == kWide ? 256 : 128, 128};
  const int padded = padded_head_size(head_size);
  if (padded == 256) return {128, 64};
  if (padded == 128) return width == kWide ? TileShape{128, 128} : TileShape{64, 64};
  // Here the softmax takes longer than the MMAs, so a third warpgroup helps. Fewer keys leave it enough registers.
  return width == kWide ? TileShape{192, 64} : TileShape{64, 128};
}

// Packed GQA: a tile's rows are tokens times the query heads that share a KV head, so they all read it once.
struct Packing {
  int group;   // query heads for each KV head
  int packs;   // parts that a group is cut into, when it is too large for one tile
  int heads;   // in a pack
  int tokens;  // in a tile
  int inverse_heads;

  static Packing make(TileShape shape, int group) {
    const int packs = ceil_div(group, 64), heads = ceil_div(group, packs);
    return {group, packs, heads, shape.rows / heads, ceil_div(1 << 16, heads)};
  }

  // row / heads, exactly for any row of a tile.
  FB_ANYWHERE int token_of(int row) const { return row * inverse_heads >> 16; }
};

// What becomes of an item's rows. All but whole ones go to scratch memory, which is slots of one token each:
// [slot, head, channel] normalized values, and a log-sum-exp for each row. A token's pieces have consecutive slots.
enum class Kind : uint8_t {
  kWhole,
  kMergedByLast,  // by whichever piece of the tile finishes last
  kMergedAtEnd,   // by all CTAs together, once every item is done
  kShared,        // the same, and the tokens belong to several requests, which have these keys in common
  kFolded,        // one CTA runs all of the tile's segments in turn, and merges each as it ends
};

// A token of a shared item.
struct Member {
  int token;
  int first_slot;
};

// A token that is merged at the end.
struct alignas(16) MergedToken {
  int token;
  int first_slot;
  int pieces;
};

// One tile of queries against a run of keys.
struct alignas(16) Item {
  int request;
  int first_token;  // row of q, or if shared the index among the list's `members`
  int tokens;
  int position;  // of the first token among the request's keys; negative if it comes before them all
  int seq_len;
  int first_key;  // a multiple of the step
  int steps;      // at least 1, even when nothing is visible; 0 marks the end of the work
  short kv_head;
  short first_head;  // within the group
  int first_slot;    // of the first token
  int pieces;        // of each token
  int piece;
  short counter;  // of the tile's finished pieces
  Kind kind;
  bool read_once;  // no other tile reads these keys

  // The keys that the query at position `at` can see.
  FB_ANYWHERE static int seen_begin(int at, Band band) { return greater(at - band.before, 0); }
  FB_ANYWHERE int seen_end(int at, Band band) const { return lesser(seq_len, at + band.after + 1); }

  // The keys that some row can see. Empty if begin >= end.
  FB_ANYWHERE Range visible(Band band) const {
    return {greater(0, position - band.before), lesser(seq_len, position + tokens + band.after)};
  }

  // The keys that are safe to load. Pages behind the window may have been freed.
  FB_ANYWHERE Range stored(Band band) const { return {visible(band).begin, seq_len}; }
};

// The item of a plan that lists its tokens' sights.
struct ListedItem : Item {
  Range common;  // keys that every row sees
  int first_seen;

  FB_ANYWHERE Range stored(Band) const { return {first_seen, seq_len}; }
};

// What a plan's indices mean. A graph can be replayed after its plan was rewritten for other heads or the other
// kind of item, and then does nothing.
struct Signature {
  uint32_t heads;  // with the KV heads, the kind of item and the head size
  int scratch_rows;

  static Signature of(int heads, int kv_heads, int head_size, bool listed, int scratch_rows) {
    return {static_cast<uint32_t>(heads) << 19 | kv_heads << 6 | listed << 5 | (head_size / 8 - 1), scratch_rows};
  }

  FB_ANYWHERE bool matches(Signature other) const { return heads == other.heads && scratch_rows == other.scratch_rows; }
};

struct alignas(16) Header {
  int count;  // of items
  Signature signature;
  int merged_tokens;
  int first_merged;
  int parity;  // which `Meeting` the next launch uses
  int first_sight;
};

// Where the CTAs wait for each other before they merge. A launch clears the one that it does not use.
struct Meeting {
  uint32_t arrivals;
  uint32_t claims;
};

// The start of a list's buffer. Its items follow, in the order that they are handed out.
struct alignas(16) WorkList {
  Header header;
  Meeting meetings[2];
  uint32_t next_ticket;
  uint32_t arrivals[3][kMaxPieces / 2];  // finished pieces, by warpgroup and an item's `counter`

  template <class T = Item>
  FB_ANYWHERE T* items() {
    return reinterpret_cast<T*>(this + 1);
  }
  // These lie further on. Their indices count from here, so that a kernel need not know the layout.
  FB_ANYWHERE Member* members() { return reinterpret_cast<Member*>(this); }
  FB_ANYWHERE MergedToken* merged() { return reinterpret_cast<MergedToken*>(this); }
  FB_ANYWHERE Sight* sights() { return reinterpret_cast<Sight*>(this); }
};

}  // namespace fastbackend::attention
