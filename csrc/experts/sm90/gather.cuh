// The warps that gather a tile's tokens into the ring, with any scales. TMA cannot, so each lane copies 16 bytes.
//
// The stage's barrier completes only once the copies have landed, and no proxy fence lies between that and wgmma. PTX
// does not promise that this is enough. FlashAttention-3's paged loads rely on the same.
#pragma once

#include "experts/params.h"
#include "gemm/formats/block_scales.cuh"
#include "ptx/tma.cuh"

namespace fastbackend::experts {

// Or writes zeros, and reads nothing.
__device__ inline void copy_vector(uint32_t to, const uint4* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

template <int kTokens>
__device__ inline int row_of_x(const GroupedParams& params, gemm::TileOrigin origin, int token) {
  if (kTokens == kUnsortedWidth) return params.by_row_pairs.divide(origin.token);
  const int place = lesser(origin.token + token, origin.token_end - 1);
  return params.tokens ? __ldcg(params.tokens + place) : place;
}

// A warp copies four rows of a slab at once. The rows past the tile's last token keep what they held.
template <int kTokens, int kSlabs, int kWarps>
struct GatheredTokens {
  static constexpr int kRowsAtOnce = 4 * kWarps, kCopies = ceil_div(kTokens, kRowsAtOnce);

  uint32_t starts[kCopies];
  int first, count;

  __device__ __forceinline__ GatheredTokens(const GroupedParams& params, const gemm::GroupedTile& tile, int thread)
      : first(thread / 8), count(tile.tokens() - first) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) starts[i] = row_of_x<kTokens>(params, tile.origin, first + i * kRowsAtOnce);
#pragma unroll
    for (uint32_t& start : starts) start *= params.x_stride;
  }

  __device__ __forceinline__ void copy(const GroupedParams& params, uint32_t slabs, int step) const {
    const int vector = ptx::lane() % 8;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int column = 8 * (step * kSlabs + slab) + vector;
      const bool exists = column < params.x_length;
      const uint4* from = params.x + (exists ? column : 0);
      const uint32_t to = slabs + (slab * kTokens + first) * kSlabRowBytes + 16 * (vector ^ first % 8);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int row = i * kRowsAtOnce;
        if (row < count) copy_vector((to ^ 16 * (row % 8)) + row * kSlabRowBytes, from + starts[i], exists);
      }
    }
  }
};

// Tokens that are in order already. The last box runs on into the next tile's.
template <int kTokens, int kSlabs>
__device__ __forceinline__ void load_boxes(const GroupedParams& params, const gemm::GroupedTile& tile, uint32_t slabs,
                                           int step, ptx::Barrier full) {
  const int boxes = ceil_div(tile.tokens(), kBoxTokens), bytes = kSlabs * boxes * kBoxTokens * kSlabRowBytes;
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(full.address), "r"(bytes) : "memory");
#pragma unroll 1
  for (int token = 0; token < tile.tokens(); token += kBoxTokens) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::tma_load(slabs + (slab * kTokens + token) * kSlabRowBytes, params.first.x_map,
                    {(step * kSlabs + slab) * kSlabColumns, tile.origin.token + token}, full,
                    ptx::CachePolicy::for_data(false));
    }
  }
}

struct NoScales {
  __device__ NoScales(const GroupedParams&, const gemm::GroupedTile&, int) {}
  __device__ void copy(const GroupedParams&, const Ring&, int) const {}
};

template <class Staged, int kThreads>
struct GatheredScales;

template <int kRows, int kTokens, bool kShared, int kThreads>
struct GatheredScales<gemm::BlockScales<kRows, kTokens, kShared>, kThreads> {
  using Staged = gemm::BlockScales<kRows, kTokens, kShared>;
  static constexpr int kWeightScales = gemm::weight_scale_count(kRows, kShared);
  static constexpr int kTokenCopies = ceil_div(kTokens, kThreads), kWeightCopies = ceil_div(kWeightScales, kThreads);

  int tokens[kTokenCopies], weights[kWeightCopies];
  int thread;

  __device__ __forceinline__ GatheredScales(const GroupedParams& params, const gemm::GroupedTile& tile, int thread)
      : thread(thread) {
    const gemm::Params& first = params.first;
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      tokens[i] = row_of_x<kTokens>(params, tile.origin, i * kThreads + thread) * first.x_scale.row_stride;
    }
#pragma unroll
    for (int i = 0; i < kWeightCopies; ++i) {
      const int index = i * kThreads + thread;
      int row = tile.origin.row + (kShared ? index / 2 * 64 + index % 2 * 8 : index);
      if (first.gated) row = row / 16 * 8 + row % 8 + row / 8 % 2 * (first.n / 2);
      weights[i] = tile.expert * params.scale_stride +
                   (lesser(row, first.n - 1) >> first.weight_scale.row_shift) * first.weight_scale.row_stride;
    }
  }

  __device__ __forceinline__ void copy(const GroupedParams& params, const Ring& ring, int step) const {
    if (kTokens != kUnsortedWidth) copy<kTokens>(Staged::of_tokens(ring), params.first.x_scale, tokens, step);
    copy<kWeightScales>(Staged::of_weights(ring), params.first.weight_scale, weights, step);
  }

 private:
  template <int kCount, int kCopies>
  __device__ __forceinline__ void copy(uint32_t to, gemm::Scale scale, const int (&starts)[kCopies], int step) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int index = i * kThreads + thread;
      if (index < kCount) ptx::copy_float(to + 4 * index, scale.data + (starts[i] + step * scale.block_stride));
    }
  }
};

}  // namespace fastbackend::experts
