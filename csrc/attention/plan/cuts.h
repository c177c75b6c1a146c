// How a request's tiles are cut along the keys.
#pragma once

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

}  // namespace fastbackend::attention
