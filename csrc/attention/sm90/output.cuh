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

// The factor for each kScaleBlock of channels.
template <class S>
using Factors = float[ceil_div(S::kChannels, kScaleBlock)];

// `half` picks one of the thread's two rows. A quad stores 64 contiguous bytes at a time.
template <class S, class Out>
__device__ inline void store_row(const Params& params, const float (&values)[S::kChannels / 2], int half, OutputRow row,
                                 const Factors<S>& factors) {
  constexpr int kVector = 16 / sizeof(Out);
  const int column = kVector * (ptx::lane() % 4);
  Out* to = row.address<Out>(params) + column;
#pragma unroll
  for (int base = 0; base < S::kChannels; base += 4 * kVector) {
    const float scale = factors[base / kScaleBlock];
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
__device__ __forceinline__ void output_row(const Params& params, const float (&values)[S::kChannels / 2], int half,
                                           OutputRow row, SoftmaxRow total) {
  const bool leads = ptx::lane() % 4 == 0;
  const float factor = row.conclude(params, total, leads);
  Factors<S> factors;
#pragma unroll
  for (float& one : factors) one = factor;
  if (!params.out_scales.quantizes()) return store_row<S, typename S::Element>(params, values, half, row, factors);
#pragma unroll
  for (int block = 0; block < S::kChannels / kScaleBlock; ++block) {
    if (!params.out_scales.blocks) continue;
    float largest = 0;
#pragma unroll
    for (int base = 0; base < kScaleBlock; base += 8) {
      const float* pair = values + (block * kScaleBlock + base) / 2 + 2 * half;
      largest = fmaxf(largest, fmaxf(fabsf(pair[0]), fabsf(pair[1])));
    }
    factors[block] = row.scale_block(params, block, quad_max(largest), factor, leads);
  }
  store_row<S, E4m3>(params, values, half, row, factors);
}

template <class S>
__device__ __forceinline__ void store_piece(const Params& params, const float (&values)[S::kChannels / 2], int half,
                                            int index, SoftmaxRow total) {
  const float scale = total.normalizer();
  if (ptx::lane() % 4 == 0) params.partial_lse[index] = total.log2_sum();
  auto* const row = reinterpret_cast<float2*>(params.partial_rows + index * params.head_size) + ptx::lane() % 4;
#pragma unroll
  for (int base = 0; base < S::kChannels; base += 8) {
    const float* pair = values + base / 2 + 2 * half;
    if (base < params.head_size) row[base / 2] = {pair[0] * scale, pair[1] * scale};
  }
}

// Adds the item's segment to those before it, and leaves the total in its place. Each warp keeps that total in 16 rows
// at the end of the scratch, laid out as its registers are.
template <class S>
__device__ __forceinline__ void fold_segment(const Params& params, Shared<S> shared, const Item& item,
                                             float (&values)[S::kChannels / 2], SoftmaxRow (&rows)[2], int warp) {
  const bool first = item.piece == 0, last = item.piece + 1 == item.pieces;
  const int first_row = params.signature.scratch_rows - (blockIdx.x + 1) * S::kRows + 16 * warp;
  auto* const kept = reinterpret_cast<float4*>(params.partial_rows + first_row * params.head_size) + ptx::lane();
  const float scales[2] = {rows[0].normalizer(), rows[1].normalizer()};
  const auto blend_of = [&](int half) {
    const float log2_sum = rows[half].log2_sum();
    rows[half] = first ? SoftmaxRow{} : shared.control.folded[tile_row(warp, half)];
    return Blend(rows[half], log2_sum);
  };
  const Blend blends[2] = {blend_of(0), blend_of(1)};
#pragma unroll
  for (int i = 0; i < S::kChannels / 8; ++i) {
    const float4 sum = !first && 8 * i < params.head_size ? __ldcg(kept + 32 * i) : float4{};
    float* const four = values + 4 * i;
    four[0] = blends[0](sum.x, four[0] * scales[0]), four[1] = blends[0](sum.y, four[1] * scales[0]);
    four[2] = blends[1](sum.z, four[2] * scales[1]), four[3] = blends[1](sum.w, four[3] * scales[1]);
  }
  if (last) return;
#pragma unroll
  for (int i = 0; i < S::kChannels / 8; ++i) {
    const float* const four = values + 4 * i;
    if (8 * i < params.head_size) kept[32 * i] = {four[0], four[1], four[2], four[3]};
  }
  __syncwarp();
  if (ptx::lane() % 4 < 2) shared.control.folded[tile_row(warp, ptx::lane() % 4)] = ptx::lane() % 4 ? rows[1] : rows[0];
}

// Called by a whole warpgroup.
template <class S>
__device__ __forceinline__ void finish_item(const Params& params, Shared<S> shared, const Item& item,
                                            float (&values)[S::kChannels / 2], const SoftmaxRow (&softmax)[2],
                                            int warp) {
  const int warpgroup = warp / 4, used_rows = item.tokens * params.packing.heads;
  const Kind kind = item.kind;
  SoftmaxRow totals[2] = {{softmax[0].base, quad_sum(softmax[0].sum)}, {softmax[1].base, quad_sum(softmax[1].sum)}};
  // Folding a lone segment changes no bit, unless the output has a further factor.
  if (kind == Kind::kFolded && (item.pieces > 1 || params.sinks || params.out_scales.quantizes())) {
    if (16 * warp < used_rows) fold_segment<S>(params, shared, item, values, totals, warp);
    if (item.piece + 1 < item.pieces) return;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    __syncwarp();
    if (16 * warp + 8 * half >= used_rows) break;
    const int row = tile_row(warp, half);
    if (kind == Kind::kWhole || kind == Kind::kFolded) {
      output_row<S>(params, values, half, OutputRow::of(params, item, row), totals[half]);
    } else if (const TileRow place(params, item, row); place.exists) {
      store_piece<S>(params, values, half, place.first_partial(params, item) + item.piece * params.heads, totals[half]);
    }
  }
  const Range rows = {64 * warpgroup, lesser(64 * warpgroup + 64, used_rows)};
  constexpr int kLoads =
      S::kWarpgroups == 3 || (S::kE4m3 && S::kSlabs > 1) || S::kChannels == 256 ? 8 : 16;  // that fit
  if (kind == Kind::kMergedByLast && rows.size() > 0)
    merge_if_last<S, 1, kLoads>(params, item, rows, warpgroup, kWarpgroupBarrier + warpgroup);
}

}  // namespace fastbackend::attention
