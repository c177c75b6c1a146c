// The shapes of the Blackwell attention kernel, and where everything lies in shared memory and in TMEM.
#pragma once

#include "attention/work.h"
#include "ptx/descriptors.h"

namespace fastbackend::attention::sm100 {

// An item has one or two halves of this many rows. A row is a lane of TMEM, and a thread of each warpgroup.
constexpr int kHalfRows = 128;

template <int kPaddedHeadSize>
struct Layout {
  using Item = attention::Item;
  static constexpr int kChannels = kPaddedHeadSize;
  static constexpr int kSlabs = kChannels / kSlabColumns;
  static constexpr bool kE4m3 = false;
  static constexpr int kStoredSlabs = kSlabs;
  static constexpr bool kHasTail = false;
  static constexpr int kRows = tile_shape(kWide, kChannels, Chip::kBlackwell).rows;
  static constexpr int kKeys = tile_shape(kWide, kChannels, Chip::kBlackwell).keys;
  static constexpr int kStages = kChannels == 64 ? 4 : 2;  // of K, and as many of V
  static constexpr int kItemSlots = 4;

  // PV starts when the weights of this many keys are ready.
  static constexpr int kEarlyKeys = 96;

  static constexpr int kQSlabBytes = kRows * kSlabRowBytes;
  static constexpr int kKeySlabBytes = kKeys * kSlabRowBytes;
  static constexpr int kStageBytes = kSlabs * kKeySlabBytes;

  FB_ANYWHERE static constexpr ptx::MmaShape qk(Dtype dtype) { return {dtype, kHalfRows, kKeys}; }
  FB_ANYWHERE static constexpr ptx::MmaShape pv(Dtype dtype) { return {dtype, kHalfRows, kChannels, true}; }

  FB_ANYWHERE static constexpr ptx::SharedTile q_tile(uint32_t q, int half) {
    return {q + half * kHalfRows * kSlabRowBytes, kQSlabBytes};
  }
  FB_ANYWHERE static constexpr ptx::SharedTile cache_tile(uint32_t stage) {
    return {stage, kSlabs > 1 ? kKeySlabBytes : 0};
  }

  // Columns of TMEM. The 16-bit weights P overwrite the upper half of the scores S that they come from.
  FB_ANYWHERE static constexpr int scores(int half) { return half * kKeys; }
  FB_ANYWHERE static constexpr int weights(int half) { return scores(half) + kKeys / 2; }
  FB_ANYWHERE static constexpr int output(int half) { return scores(2) + half * kChannels; }

  struct alignas(16) Memory {
    char q[kSlabs * kQSlabBytes];
    char k[kStages][kStageBytes];
    char v[kStages][kStageBytes];
    char staging[kHalfRows * 2 * kChannels];
    float notes[2][2][kHalfRows];  // by half: a step's factors, or an item's bases and sums
    char answer[16];
    Item items[kItemSlots];
    Header header;
    uint64_t item_barriers[2 * kItemSlots];
    uint64_t q_barriers[2];
    uint64_t k_barriers[2 * kStages];
    uint64_t v_barriers[2 * kStages];
    uint64_t staging_barriers[2];
    uint64_t wants_item, answered, drained;
    struct {
      uint64_t notes[2];
      uint64_t scores, early, late, output;
    } halves[2];
    uint32_t tmem;
  };
};

}  // namespace fastbackend::attention::sm100
