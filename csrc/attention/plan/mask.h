// Turns chunks, ranges and trees into each query's `Sight`, which is all that the kernel knows of them.
#pragma once

#include "attention/work.h"

namespace fastbackend::attention {

// What a caller may add to a causal band. There are ranges or a tree, and never both.
struct Mask {
  int chunk = kUnbounded;          // a query sees no key before the last multiple of this
  Tensor<3> ranges = {};           // [request, range, begin and end]: a query in one sees ahead to its end
  const uint64_t* tree = nullptr;  // for each token, bit j is set if it sees its request's query j
};

// The mask of one request. Its queries are counted from 0.
class RequestMask {
 public:
  FB_ANYWHERE RequestMask(Band band, const Mask& mask, int request, Range rows, int seq_len)
      : band_(band),
        mask_(mask),
        request_(request),
        first_row_(rows.begin),
        root_(seq_len - rows.size()),
        seq_len_(seq_len) {}

  FB_ANYWHERE Sight sight(int query) const {
    if (!in_tree(query)) return {keys_of(query)};
    // Its position is that of the root plus its depth, and its ancestors fill the positions between.
    const uint64_t itself = uint64_t{1} << query;
    uint64_t seen = (mask_.tree[first_row_ + query] & (itself - 1)) | itself;
    const int begin = begin_at(root_ + count_ones(seen) - 1);
    for (int position = root_; position < begin; ++position) seen &= seen - 1;
    return {{lesser(begin, root_), root_ + query + 1}, ~seen << (kMaxTreeTokens - 1 - query)};
  }

  // Outside a tree, neither end of a query's keys lies before that of an earlier query. Inside, the root bounds them.
  FB_ANYWHERE Range seen_by_some(Range queries) const {
    return {keys_of(in_tree(queries.begin) ? 0 : queries.begin).begin, keys_of(queries.end - 1).end};
  }

  FB_ANYWHERE Range seen_by_all(Range queries) const {
    return {keys_of(queries.end - 1).begin, in_tree(queries.begin) ? root_ : keys_of(queries.begin).end};
  }

  // The last query that ends a chunk, or a negative number.
  FB_ANYWHERE int last_chunk_end() const {
    return seq_len_ < mask_.chunk ? -1 : seq_len_ / mask_.chunk * mask_.chunk - 1 - root_;
  }

 private:
  FB_ANYWHERE bool in_tree(int query) const { return mask_.tree && query < kMaxTreeTokens && root_ >= 0; }

  FB_ANYWHERE int begin_at(int position) const { return position - lesser(band_.before, position % mask_.chunk); }

  FB_ANYWHERE Range keys_of(int query) const {
    const int position = root_ + query;
    if (position < 0) return {};
    Range keys = {begin_at(position), position + 1};
    const Tensor<3>& ranges = mask_.ranges;
    for (int i = 0; i < ranges.size[1]; ++i) {
      const int* ends = static_cast<const int*>(ranges.data) + request_ * ranges.stride[0] + i * ranges.stride[1];
      if (ends[0] <= position) keys.end = clamp(ends[1], keys.end, seq_len_);
    }
    return keys;
  }

  const Band band_;
  const Mask& mask_;
  const int request_, first_row_;
  const int root_;  // the position of the first query; negative if there are more queries than keys
  const int seq_len_;
};

}  // namespace fastbackend::attention
