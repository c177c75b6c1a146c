// The end of an item: its rows go to the output, or to scratch memory to be merged with the tile's other pieces.
#pragma once

#include "attention/merge.cuh"
#include "attention/sm90/scores.cuh"

namespace fastbackend::attention {

// Afterwards lane q of each quad holds word q of all four lanes.
__device__ inline void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = ptx::lane() & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      const uint32_t got = __shfl_xor_sync(ptx::kAllLanes, upper ? words[i] : words[i + distance], distance);
      words[i] = upper ? got : words[i];
      words[i + distance] = upper ? words[i + distance] : got;
    }
  }
}

// `half` picks one of the thread's two rows. A quad stores 64 contiguous bytes at a time.
template <class S, class Out>
__device__ inline void store_row(const Params& params, const float (&values)[S::kChannels / 2], int half, OutputRow row,
                                 float scale) {
  constexpr int kVector = 16 / sizeof(Out);
  const int column = kVector * (ptx::lane() % 4);
  Out* to = row.address<Out>(params) + column;
#pragma unroll
  for (int base = 0; base < S::kChannels; base += 4 * kVector) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = values + (base + kVector * i) / 2 + 2 * half;
      if constexpr (std::is_same_v<Out, E4m3>) {
        words[i] = pack_e4m3(scale * float4{pair[0], pair[1], pair[4], pair[5]});
      } else {
        words[i] = pack<Out>(pair[0] * scale, pair[1] * scale);
      }
    }
    transpose_in_quad(words);
    uint4 vector = {words[0], words[1], words[2], words[3]};
    if constexpr (std::is_same_v<Out, E4m3>) {  // each word holds two of the first eight channels, then two of the next
      vector = {__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
                __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
    }
    if (row.exists && base + column < params.head_size) __stcs(reinterpret_cast<uint4*>(to + base), vector);
  }
}

template <class S>
__device__ inline void store_partial_row(const Params& params, const float (&values)[S::kChannels / 2], int half,
                                         int index, SoftmaxRow softmax) {
  const int column = 2 * (ptx::lane() % 4);
  const float scale = softmax.normalizer();
  float* to = params.partial_rows + index * params.head_size + column;
  if (column == 0) params.partial_lse[index] = softmax.log2_sum();
#pragma unroll
  for (int base = 0; base < S::kChannels; base += 8) {
    const float* pair = values + base / 2 + 2 * half;
    if (base < params.head_size) *reinterpret_cast<float2*>(to + base) = {pair[0] * scale, pair[1] * scale};
  }
}

// Called by a whole warpgroup.
template <class S>
__device__ inline void finish_item(const Params& params, const Item& item, const float (&values)[S::kChannels / 2],
                                   const SoftmaxRow (&softmax)[2], int warp) {
  const int warpgroup = warp / 4, used_rows = item.tokens * params.packing.heads;
  const bool whole = item.pieces == 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (16 * warp + 8 * half >= used_rows) break;
    const int row = tile_row(warp, half);
    const SoftmaxRow total{softmax[half].base, quad_sum(softmax[half].sum)};
    if (whole) {
      const OutputRow place(params, item, row);
      const float scale = place.conclude(params, total, ptx::lane() % 4 == 0);
      params.out_scale ? store_row<S, E4m3>(params, values, half, place, scale)
                       : store_row<S, typename S::Element>(params, values, half, place, scale);
    } else if (row < used_rows) {
      store_partial_row<S>(params, values, half, (item.first_partial + item.piece) * S::kRows + row, total);
    }
  }
  const int rows = lesser(64, used_rows - 64 * warpgroup);
  if (whole || rows <= 0) return;

  if (!completes_tile(params, item, warpgroup, kWarpgroupBarrier + warpgroup)) return;
  constexpr int kLoads = S::kWarpgroups == 3 || (S::kE4m3 && S::kSlabs > 1) ? 8 : 16;  // what the registers can hold
  if (rows * S::kChannels <= 1024) {
    merge_rows<S, 1, kLoads>(params, item, S::kRows, 64 * warpgroup, rows);
  } else {
    merge_rows<S, kLoads / 4, 4>(params, item, S::kRows, 64 * warpgroup, rows);
  }
  __syncwarp();
}

}  // namespace fastbackend::attention
