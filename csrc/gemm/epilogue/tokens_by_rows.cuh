// A tile of sums with tokens on wgmma's 64-row side: `warp` has all weight rows of the tokens from 16 * warp.
#pragma once

#include "gemm/epilogue/values.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"

namespace fastbackend::gemm {

// As much as leaves room for the deepest ring.
FB_ANYWHERE constexpr int warp_staging_bytes(int rows) { return (rows == 256 ? 2 : 1) * 16 * kSlabRowBytes; }

// Each warp hands its own tokens to TMA, in a box for every 64 weight rows, and meets no other warp.
template <int kRows, int kTokens>
struct TokensByRows {
  static constexpr TileShape kTile{kRows, kTokens};
  static constexpr int kCount = kRows / 2, kThreads = 2 * kTokens;
  static constexpr int kWarpgroupRows = 0, kWarpgroupTokens = 64;
  static constexpr bool kHoldsBlocks = kRows == OutputBlocks::kRows;
  static constexpr int kWarpStagingBytes = warp_staging_bytes(kRows);

  uint32_t staging;

  template <Output kOutput>
  __device__ void store(const Params& params, float (&sums)[kCount], TileOrigin origin, int, int warp) const {
    constexpr int kShrink = shrink_of(kOutput), kRowBytes = kSlabRowBytes / kShrink, kBoxBytes = 16 * kRowBytes;
    constexpr int kBoxes = kRows / 64, kBuffers = kWarpStagingBytes / kBoxBytes;
    const int lane = ptx::lane(), first_token = origin.token + 16 * warp;
    const bool whole = params.stages_whole_tile;
    const uint32_t mine = staging + warp * (whole ? kBoxes * kBoxBytes : kWarpStagingBytes);

    // Either way, values 4j to 4j + 3 are then wgmma's fragment of the output's columns from 8j.
    if constexpr (kOutput == Output::kPlain) {
      if (params.bias) add_bias(params, sums, origin.row);
    } else {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) sums[i] = gate_times(params, sums[i + i / 4 * 4], sums[i + i / 4 * 4 + 4]);
    }
    float to_e4m3[2];
    if constexpr (kOutput == Output::kGatedE4m3) {
      if (kHoldsBlocks && params.out_blocks.scales) {
        choose_scales(params, sums, {origin.row, first_token, origin.token_end}, to_e4m3);
      } else {
        to_e4m3[0] = to_e4m3[1] = fast_reciprocal(__ldcg(params.out_scale));
      }
    }

#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      if (box % kBuffers == 0 && (box == 0 || !whole)) ptx::wait_for_tma_stores(), __syncwarp();
      const uint32_t buffer = mine + (whole ? box : box % kBuffers) * kBoxBytes;
      if constexpr (kOutput == Output::kGatedE4m3) {
        stage_e4m3(buffer, sums + 16 * box, to_e4m3);
      } else {
        const float* values = sums + 32 / kShrink * box;
        params.fp16 ? stage<Fp16, kRowBytes>(buffer, values) : stage<Bf16, kRowBytes>(buffer, values);
      }
      ptx::fence_async_proxy();
      __syncwarp();
      if (ptx::elect_one()) ptx::tma_store(params.out_map, {(origin.row + 64 * box) / kShrink, first_token}, buffer);
    }
  }

  // For `reduce_tile`.
  __device__ static void store_partial(const float (&sums)[kCount], uint32_t shared, int warp) {
    constexpr int kPitch = TileShape{kRows, kTokens}.partial_row_bytes(), kSecondRows = 4 * kRows / 2;
    const uint32_t mine = shared + (16 * warp + ptx::lane() / 4) * kPitch + 8 * (ptx::lane() % 4);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      ptx::store_shared(mine + i / 2 % 2 * 8 * kPitch + i / 4 % 2 * kSecondRows + i / 8 * 32, sums[i], sums[i + 1]);
    }
  }

 private:
  __device__ static void add_bias(const Params& params, float (&sums)[kCount], int first_row) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float bias = bias_of(params, first_row + i / 2 * 8 + 2 * (ptx::lane() % 4) + i % 2);
      sums[i / 2 * 4 + i % 2] += bias, sums[i / 2 * 4 + i % 2 + 2] += bias;
    }
  }

  // Four lanes hold a token's whole block. Going through bf16 gives the bits that a launch of `quantize` would.
  __device__ static void choose_scales(const Params& params, float (&values)[kCount], TileOrigin origin,
                                       float (&to_e4m3)[2]) {
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kCount / 2; i += 2) {
      const uint32_t pair = pack<Bf16>(values[i], values[i + 1]);
      values[i] = __uint_as_float(pair << 16), values[i + 1] = __uint_as_float(pair & 0xffff0000);
      largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
    }
    const auto [scales, token_stride, block_stride] = params.out_blocks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float size = largest[half];
      for (const int distance : {1, 2}) size = fmaxf(size, __shfl_xor_sync(ptx::kAllLanes, size, distance));
      const float scale = e4m3_scale_for(size);
      const int token = origin.token + 8 * half + ptx::lane() / 4;
      if (ptx::lane() % 4 == 0 && token < origin.token_end)
        scales[token * token_stride + origin.row / kRows * block_stride] = scale;
      to_e4m3[half] = fast_reciprocal(scale);
    }
  }

  // With the swizzle that TMA has for rows of that width.
  template <class Element, int kRowBytes>
  __device__ static void stage(uint32_t buffer, const float* values) {
    const int token = ptx::lane() % 16, swizzle = token % 8 * kRowBytes / kSlabRowBytes;
#pragma unroll
    for (int vector = 0; vector < kRowBytes / 16; vector += 2) {
      const float* d = values + 4 * vector;
      ptx::store_matrices(
          buffer + token * kRowBytes + 16 * ((vector + ptx::lane() / 16) ^ swizzle),
          {pack<Element>(d[0], d[1]), pack<Element>(d[2], d[3]), pack<Element>(d[4], d[5]), pack<Element>(d[6], d[7])});
    }
  }

  __device__ static void stage_e4m3(uint32_t buffer, const float* values, const float (&factors)[2]) {
    constexpr int kRowBytes = 32;
    const uint32_t mine = buffer + ptx::lane() / 4 * kRowBytes + 2 * (ptx::lane() % 4);
#pragma unroll
    for (int column = 0; column < kRowBytes; column += 8) {
      const float* d = values + column / 2;
      const uint32_t four = pack_e4m3({factors[0] * d[0], factors[0] * d[1], factors[1] * d[2], factors[1] * d[3]});
      ptx::store_shared_2_bytes(mine + column, four),
          ptx::store_shared_2_bytes(mine + 8 * kRowBytes + column, four >> 16);
    }
  }
};

}  // namespace fastbackend::gemm
