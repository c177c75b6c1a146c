// What an e4m3 cache adds: Q takes the keys' type, and the values take that of the weights.
//
// An MMA needs both operands in one type. Rounding Q or the softmax weights to e4m3 would add as much error as the
// cache has, so neither is done: Q is the sum of two e4m3 terms, and V is widened to Q's type, which also
// spares transposing it.
#pragma once

#include "attention/sm90/scores.cuh"

namespace fastbackend::attention {

// One row of Q in shared memory, of which each thread of a quad takes four channels in every 16. The row is `scale`
// times the sum of a large and a small term. It is read twice, for want of registers.
template <class S>
class QueryRow {
 public:
  static constexpr int kParts = S::kChannels / 16;
  struct Terms {
    uint32_t small, large;
  };

  __device__ QueryRow(uint32_t tile, int warp, int half, float& scale)
      : row_(tile + tile_row(warp, half) * kSlabRowBytes + 8 * (ptx::lane() % 2)) {
    constexpr float kSmallestRow = 0x1p-40f;  // keeps the scale of a row of zeros positive
    float largest = kSmallestRow;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const float4 four = part(i);
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w))));
    }
    // A power of two, so that scaling is exact, which puts the largest value between 128 and 256.
    const int exponent = __float_as_int(quad_max(largest)) & 0x7f800000;
    scale = __int_as_float(exponent - (7 << 23));
    inverse_ = __uint_as_float((254u + 7 << 23) - exponent);
  }

  __device__ Terms terms(int i) const {
    float4 rest = inverse_ * part(i);
    const uint32_t large = pack_e4m3(rest);
    rest += -1.0f * unpack<Fp16>(widen_e4m3(large));
    return {pack_e4m3(rest), large};
  }

 private:
  __device__ float4 part(int i) const {
    const int vector = (2 * (i % 4) + ptx::lane() / 2 % 2) ^ ptx::lane() / 4;
    return unpack<typename S::Element>(ptx::load_shared_8_bytes(row_ + i / 4 * S::kQSlabBytes + 16 * vector));
  }

  const uint32_t row_;
  float inverse_;
};

// Reads a warp's 16 rows of Q from `tile` as A operands. For each 32 channels there is a small term, and in the second
// half of `terms` the large one, since tensor cores drop the low bits of what they add to a large sum.
template <class S>
__device__ inline void split_queries(uint32_t tile, int warp, int used_rows, uint32_t (&terms)[S::kChannels / 16][4],
                                     float (&scales)[2]) {
  constexpr int kParts = QueryRow<S>::kParts;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (16 * warp + 8 * half >= used_rows) {
      scales[half] = 1;
#pragma unroll
      for (auto& term : terms) term[half] = term[2 + half] = 0;
      continue;
    }
    const QueryRow<S> row(tile, warp, half, scales[half]);
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const auto [small, large] = row.terms(i);
      terms[i / 2][i % 2 * 2 + half] = small;
      terms[kParts / 2 + i / 2][i % 2 * 2 + half] = large;
    }
  }
}

// Where the terms of the channels from 32 * part lie in a row that was split in place, in units of 32 bytes.
__device__ constexpr int place_of_term(int part, bool large) { return part / 2 * 4 + 2 * large + part % 2; }

// For a head too wide for registers. A slab's row becomes the small terms of its 64 channels, and then the large ones.
// Run by a warpgroup.
template <class S>
__device__ inline void split_queries_in_place(uint32_t tile, int warp, int used_rows, float (&scales)[2]) {
  const int lane = ptx::lane();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    scales[half] = 1;
    if (16 * warp + 8 * half >= used_rows) continue;
    const QueryRow<S> row(tile, warp, half, scales[half]);
#pragma unroll 1
    for (int slab = 0; slab < S::kSlabs; ++slab) {
      typename QueryRow<S>::Terms terms[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) terms[i] = row.terms(4 * slab + i);
      __syncwarp();
      const uint32_t to = tile + slab * S::kQSlabBytes + tile_row(warp, half) * kSlabRowBytes + 4 * (lane % 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::store_shared_4_bytes(to + 16 * (i ^ lane / 4), terms[i].small);
        ptx::store_shared_4_bytes(to + 16 * ((4 + i) ^ lane / 4), terms[i].large);
      }
    }
  }
  ptx::fence_async_proxy();
  ptx::named_sync(kWarpgroupBarrier + warp / 4, ptx::kWarpgroupThreads);
}

// What widened values must be multiplied by.
template <class S>
constexpr float kWidenedScale = std::is_same_v<typename S::Element, Bf16> ? 0x1p120f : 1.0f;

// Each warp takes its `part` of the keys. Eight neighbouring lanes take the same channels of eight keys, which the
// swizzle puts in eight banks.
template <class S>
__device__ void widen_values(Shared<S> shared, int part) {
  constexpr int kEightRows = 8 * kSlabRowBytes, kPartBytes = S::kKeySlabBytes / S::kWideningWarps;
  constexpr auto widen = kWidenedScale<S> == 1.0f ? widen_e4m3 : spread_e4m3;
  const int key = ptx::lane() % 8, vector = ptx::lane() / 8;
  const uint32_t row = part * kPartBytes + key * kSlabRowBytes;
  const uint32_t from = row + 16 * (vector ^ key), to = row + 16 * (2 * vector ^ key);

  // Counting takes fewer registers than keeping a place in each ring.
  for (uint32_t item = 0, step = 0;; ++item) {
    const Ring items = shared.item_ring().after(item);
    items.wait_until_full("an item to widen");
    int steps = ptx::uniform(shared.control.items[items.slot].steps);
    if (steps == 0) return;
    items.release();
#pragma unroll 1
    for (; steps > 0; --steps, ++step) {
      const Ring loaded = shared.k_ring().after(step), widened = shared.v_ring().after(step);
      loaded.wait_until_full("V to widen");
      widened.wait_until_empty("an empty stage for widened V");
      // Each load is issued before the stores of the one before, or the warp would spend half of its time waiting.
#pragma unroll 1
      for (int slab = 0; slab < S::kSlabs; ++slab) {
        const uint32_t source =
            shared.loaded_v(loaded.slot) +
            (S::kStoredSlabs == 1 ? from ^ 64 * slab : slab / 2 * S::kKeySlabBytes + (from ^ slab % 2 * 64));
        const uint32_t target = shared.v(widened.slot) + slab * S::kKeySlabBytes + to;
        uint4 next = ptx::load_shared_16_bytes(source);
#pragma unroll
        for (int rows = 0; rows < kPartBytes; rows += kEightRows) {
          const uint4 narrow = next;
          if (rows + kEightRows < kPartBytes) next = ptx::load_shared_16_bytes(source + rows + kEightRows);
          ptx::store_shared(target + rows, widen(narrow.x), widen(narrow.y));
          ptx::store_shared((target ^ 16) + rows, widen(narrow.z), widen(narrow.w));
        }
      }
      ptx::fence_async_proxy();
      widened.full().arrive();
      __syncwarp();
      loaded.release();
    }
  }
}

}  // namespace fastbackend::attention
