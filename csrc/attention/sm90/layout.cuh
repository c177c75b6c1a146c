// The shapes of the Hopper attention kernel, and its shared memory.
#pragma once

#include "attention/params.h"
#include "common/e4m3.cuh"
#include "common/ring.cuh"
#include "common/softmax.cuh"
#include "ptx/shared.cuh"

namespace fastbackend::attention {

template <class ElementType, class StoredType, class MaskType, Width kWidth, int kMostChannels>
struct Shape {
  using Element = ElementType;  // of q and out
  using Stored = StoredType;    // in the cache
  using Mask = MaskType;
  using Item = typename Mask::Item;
  static constexpr bool kE4m3 = std::is_same_v<Stored, E4m3>;
  static constexpr int kChannels = padded_head_size(kMostChannels);  // in memory
  static constexpr int kUsedChannels = kMostChannels;                // by the MMAs
  // Then the second slab is loaded only as far as the head goes. TMA is slow to fill the rest with zeros.
  static constexpr bool kHasTail = kUsedChannels < kChannels;
  static constexpr int kSlabs = kChannels / kSlabColumns;
  static constexpr int kStoredSlabs = kE4m3 ? ceil_div(kSlabs, 2) : kSlabs;
  static constexpr int kRows = tile_shape(kWidth, kChannels).rows;
  static constexpr int kKeys = tile_shape(kWidth, kChannels).keys;
  static constexpr int kWarpgroups = kRows / 64;
  static constexpr int kMathWarps = 4 * kWarpgroups;
  static constexpr int kThreads = 128 * (1 + kWarpgroups);

  // Q in registers frees its buffer for the next item at once, and spares shared memory a read in every step.
  static constexpr bool kQInRegisters = kChannels <= 128;
  // With no other warpgroup to take turns with, the softmax runs under its own PV. 16-bit keys come too slowly to gain.
  static constexpr bool kOverlapsSoftmax = kE4m3 && kWarpgroups == 1;
  static constexpr int kWideningWarps = kE4m3 ? 2 : 0;
  static constexpr int kStages = kChannels == 256 ? 2 + kE4m3 : kWarpgroups == 3 ? 6 : kStoredSlabs < kSlabs ? 4 : 3;
  // V's ring. With e4m3, V is loaded in K's ring and widened into this one, whose stages follow the loaded ones.
  static constexpr int kValueStages = kE4m3 ? 2 : kStages;
  static constexpr int kItemSlots = 4;

  // A narrow CTA takes half of an SM, so the kernels before and after it can overlap with it.
  static constexpr int kCtasPerSm = kWarpgroups == 1 ? 2 : 1;
  static constexpr int kLoadRegisters = kWarpgroups == 3 ? 32 : kOverlapsSoftmax ? 40 : 24;
  static constexpr int kMathRegisters = kWarpgroups == 1 ? 256 - kLoadRegisters : kWarpgroups == 2 ? 240 : 160;

  static constexpr int kQSlabBytes = kRows * kSlabRowBytes;
  static constexpr int kKeySlabBytes = kKeys * kSlabRowBytes;
  static constexpr int kQBytes = kSlabs * kQSlabBytes;
  static constexpr int kStageBytes = kStoredSlabs * kKeySlabBytes;
  static constexpr int kValueStageBytes = kSlabs * kKeySlabBytes;
  static constexpr int kWidenedOffset = kE4m3 ? kStages * kStageBytes : 0;
};

template <class S>
struct alignas(1024) Tiles {
  char q[S::kQBytes];
  char k[S::kStages][S::kStageBytes];
  char v[S::kWidenedOffset + S::kValueStages * S::kValueStageBytes];
};

// Follows the tiles.
template <class S>
struct Control {
  typename S::Item items[S::kItemSlots];
  Header header;
  uint64_t item_barriers[2 * S::kItemSlots];
  uint64_t q_barriers[2];
  uint64_t k_barriers[2 * S::kStages];
  uint64_t v_barriers[2 * S::kValueStages];
  uint64_t wants_item;
  float k_scale, v_scale;
  int answer;                   // from one math thread to the others
  SoftmaxRow folded[S::kRows];  // the segments so far
};

template <class S>
struct Shared {
  // At least just over half of an SM: a GEMM still fits beside this CTA, but a second one of these does not. An SM's
  // share of the memory bus does not grow with its CTAs, so one that got two would finish last by far.
  static constexpr int kBytes = greater<int>(sizeof(Tiles<S>) + sizeof(Control<S>), 113 * 1024 + 128);
  static_assert(kBytes <= kMaxSharedBytes);

  Tiles<S>& tiles;
  Control<S>& control;

  __device__ explicit Shared(char* memory)
      : tiles(*reinterpret_cast<Tiles<S>*>(memory)),
        control(*reinterpret_cast<Control<S>*>(memory + sizeof(Tiles<S>))) {}

  __device__ Ring item_ring() const { return {ptx::shared_address(control.item_barriers), S::kItemSlots}; }
  __device__ Ring q_ring() const { return {ptx::shared_address(control.q_barriers), 1}; }
  __device__ Ring k_ring() const { return {ptx::shared_address(control.k_barriers), S::kStages}; }
  __device__ Ring v_ring() const { return {ptx::shared_address(control.v_barriers), S::kValueStages}; }
  __device__ ptx::Barrier wants_item() const { return {ptx::shared_address(&control.wants_item)}; }

  __device__ uint32_t q() const { return ptx::shared_address(tiles.q); }
  __device__ uint32_t k(int slot) const { return ptx::shared_address(tiles.k) + slot * S::kStageBytes; }
  __device__ uint32_t loaded_v(int slot) const { return ptx::shared_address(tiles.v) + slot * S::kStageBytes; }
  __device__ uint32_t v(int slot) const { return loaded_v(0) + S::kWidenedOffset + slot * S::kValueStageBytes; }
};

// Named barriers, one of each for each math warpgroup.
constexpr int kTurnBarrier = 1;
constexpr int kWarpgroupBarrier = 4;
// And one for all of them.
constexpr int kAllMathBarrier = 7;

}  // namespace fastbackend::attention
