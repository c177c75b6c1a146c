// The two masks that the kernel can be built with. Each names its kind of item, says which keys an item's rows all see,
// so that most steps skip it, and hides the scores of the other steps.
#pragma once

#include "attention/load.cuh"
#include "attention/sm90/scores.cuh"

namespace fastbackend::attention {

// Causal or not, with or without a window: a row's keys follow from its position.
struct BandMask {
  using Item = attention::Item;

  __device__ static int common_begin(const Params& params, const Item& item) {
    return Item::seen_begin(item.position + item.tokens - 1, params.band);
  }

  __device__ static int common_end(const Params& params, const Item& item) {
    return item.seen_end(item.position, params.band);
  }

  // `scores` are those of the keys from `key`.
  template <int kCount>
  __device__ static void apply(float (&scores)[kCount], const Params& params, const Header&, const Item& item, int key,
                               int warp) {
    const Band band = params.band;
    const int first = key + 2 * (ptx::lane() % 4);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int position = item.position + params.packing.token_of(tile_row(warp, row));
      const int end = item.seen_end(position, band) - first;
      const int begin = Item::seen_begin(position, band) - first;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * row + i % 2];
        if (i / 2 * 8 + i % 2 >= end) score = -INFINITY;
      }
      if (band.before == kUnbounded) continue;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * row + i % 2];
        if (i / 2 * 8 + i % 2 < begin) score = -INFINITY;
      }
    }
  }
};

// Anything else: the plan lists each token's `Sight`.
struct ListedMask {
  using Item = ListedItem;

  __device__ static int common_begin(const Params&, const Item& item) { return item.common.begin; }
  __device__ static int common_end(const Params&, const Item& item) { return lesser(item.common.end, item.seq_len); }

  template <int kCount>
  __device__ static void apply(float (&scores)[kCount], const Params& params, const Header& header, const Item& item,
                               int key, int warp) {
    const int first = key + 2 * (ptx::lane() % 4);
    const Sight sights[2] = {sight_of(params, header, item, tile_row(warp, 0)),
                             sight_of(params, header, item, tile_row(warp, 1))};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int word = 0; word < kCount / 16; ++word) {
        const uint32_t hidden = sights[row].hidden_from(first + 32 * word, item.seq_len);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (hidden & 1u << (i / 2 * 8 + i % 2)) scores[16 * word + i / 2 * 4 + 2 * row + i % 2] = -INFINITY;
        }
      }
    }
  }

 private:
  __device__ static Sight sight_of(const Params& params, const Header& header, const Item& item, int row) {
    if (item.kind == Kind::kShared) return {{0, item.seq_len}};
    const int token = item.first_token + lesser(params.packing.token_of(row), item.tokens - 1);
    return fetch(params.list->sights() + header.first_sight + token);
  }
};

}  // namespace fastbackend::attention
