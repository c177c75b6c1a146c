// The last stage of planning: writes each entry's items, the tokens that are shared or merged at the end, and any
// sights.
//
// A request's tiles go out longest first, a few KV heads at a time, so that the keys in use fit in L2. Items that only
// wait for memory alternate with the others, so that the memory bus and the tensor cores work at the same time.
#pragma once

#include "attention/plan/cuts.h"

namespace fastbackend::attention {

class ItemWriter {
 public:
  FB_ANYWHERE explicit ItemWriter(const Batch& batch) : batch_(batch), summary_(*batch.arrays.summary) {}

  // `threads` divide the entries equally among themselves.
  template <class Team>
  FB_ANYWHERE void run(Team team, int threads) const {
    const int lanes = greater(8, threads / greater(1, summary_.entries));
    team.each(summary_.entries * lanes, [&](int i) {
      const Entry entry = batch_.arrays.entries[i / lanes];
      for (int index = i % lanes; index < entry.tiles * batch_.packs() * entry.pieces; index += lanes)
        write_item(entry, item_of(entry, index), ticket_of(rank_of(entry, i / lanes, index)));
      for (int token = i % lanes; entry.kind == Kind::kMergedAtEnd && token < entry.tokens; token += lanes)
        write_token(entry, token);
      for (int token = i % lanes; batch_.is_masked(entry) && token < entry.tokens; token += lanes)
        batch_.arrays.sights[entry.first_token + token] = batch_.mask_of(entry).sight(token);
    });
  }

 private:
  static constexpr int kL2Budget = 16 << 20;

  FB_ANYWHERE uint32_t rank_of(const Entry& entry, int entry_index, int index) const {
    const EvenParts bands = EvenParts::of(entry.tiles, entry.bands(summary_.bands));
    const int tile_items = batch_.packs() * entry.pieces, band = bands.index_of(index / tile_items);
    return batch_.arrays.ranks[entry_index * summary_.bands + band].first_item + index -
           bands.part(band).begin * tile_items;
  }

  // From a place in the ranking: items of the two kinds alternate for as long as both last.
  FB_ANYWHERE uint32_t ticket_of(uint32_t place) const {
    const uint32_t streaming = summary_.streaming_items, pairs = lesser(streaming, summary_.items - streaming);
    const bool second = place >= streaming;
    const uint32_t rank = second ? place - streaming : place;
    return rank < pairs ? 2 * rank + second : pairs + rank;
  }

  FB_ANYWHERE void write_item(const Entry& entry, const Item& item, uint32_t ticket) const {
    if (!batch_.geometry.listed) {
      batch_.list->items()[ticket] = item;
    } else if (!batch_.is_masked(entry)) {
      batch_.list->items<ListedItem>()[ticket] = {item, {0, item.seq_len}, 0};
    } else {
      const RequestMask mask = batch_.mask_of(entry);
      const Range queries = {item.first_token - entry.first_token, item.first_token - entry.first_token + item.tokens};
      batch_.list->items<ListedItem>()[ticket] = {item, mask.seen_by_all(queries), mask.seen_by_some(queries).begin};
    }
  }

  FB_ANYWHERE void write_token(const Entry& entry, int token) const {
    const int pieces = entry.first_piece + entry.pieces;
    const Member member = {entry.first_token + token, entry.first_slot + token * pieces};
    batch_.arrays.merged[entry.first_merged + token] = {member.token, member.first_slot, pieces};
    if (entry.first_piece == 0) return;
    const Path& path = batch_.arrays.paths[entry.request];
    for (int level = 0; level < path.depth; ++level) {
      const int first = batch_.entry_of_run(entry.request, level).first_token + path.levels[level].place;
      batch_.list->members()[first + token] = member;
    }
  }

  struct Place {
    int pack, tile, piece;
  };

  FB_ANYWHERE Place place_of(const Entry& entry, int index) const {
    // The tiles of a run read the same keys, so they start together.
    if (entry.kind == Kind::kShared)
      return {index / entry.tiles % batch_.packs(), index % entry.tiles, index / entry.tiles / batch_.packs()};
    // From the outside in: sections of heads, tiles from the last, pieces, the section's heads.
    const int step_bytes = 4 * batch_.geometry.head_size * batch_.shape.keys;
    const int fitting = kL2Budget / step_bytes / entry.longest * batch_.packing.packs;
    // A section that was any smaller would start its longest tiles with too little work left to run beside them.
    const int sections = entry.tiles == 1 || summary_.bands > 1 ? 1 : greater(1, batch_.packs() / greater(1, fitting));
    const EvenParts parts = EvenParts::of(batch_.packs(), sections);
    const Range section = parts.part(parts.index_of(index / (entry.tiles * entry.pieces)));
    const int first_pack = section.begin, width = section.size();
    index -= first_pack * entry.tiles * entry.pieces;
    return {first_pack + index % width, entry.tiles - 1 - index / width / entry.pieces, index / width % entry.pieces};
  }

  // A piece with no steps of its own gets one in which it sees no key.
  FB_ANYWHERE Range steps_of(const Entry& entry, const Item& tile, int piece) const {
    if (!batch_.geometry.batch_invariant || entry.pieces == 1)
      return EvenParts::of(tile.steps, entry.pieces).part(piece);
    const int segment = kSegmentKeys / batch_.shape.keys;
    const int begin = (segments_of(batch_, entry).begin + piece) * segment - tile.first_key / batch_.shape.keys;
    if (begin + segment <= 0) return {tile.steps, tile.steps};
    return {greater(0, begin), lesser(tile.steps, begin + segment)};
  }

  FB_ANYWHERE Item item_of(const Entry& entry, int index) const {
    const auto [pack, tile, piece] = place_of(entry, index);
    Item item = whole_tile(batch_, entry, tile);
    const Range steps = steps_of(entry, item, piece);
    item.first_key += steps.begin * batch_.shape.keys;
    item.steps = greater(1, steps.size());
    item.kv_head = pack / batch_.packing.packs;
    item.first_head = pack % batch_.packing.packs * batch_.packing.heads;
    item.pieces = entry.first_piece + entry.pieces;
    item.piece = entry.first_piece + piece;
    item.first_slot = entry.first_slot + tile * batch_.packing.tokens * item.pieces;
    item.counter = entry.first_counter + tile * batch_.packs() + pack;
    item.kind = entry.kind;
    item.read_once = entry.tiles * batch_.packing.packs == 1;
    return item;
  }

  const Batch& batch_;
  const Summary summary_;
};

}  // namespace fastbackend::attention
