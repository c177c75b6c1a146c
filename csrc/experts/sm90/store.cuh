// The epilogue of a grouped tile. Its tokens end anywhere, so threads store it, 16 bytes each, and not TMA.
#pragma once

#include "experts/params.h"
#include "fused/quantize.cuh"
#include "gemm/epilogue/rows_by_tokens.cuh"
#include "gemm/epilogue/tokens_by_rows.cuh"

namespace fastbackend::experts {

using gemm::GroupedTile;

// Unlike fminf, this keeps a NaN.
__device__ inline float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

__device__ inline float gate_times(const GroupedParams& params, float gate, float up) {
  const float clamped = -at_most(-at_most(up, params.limit), params.limit);
  return gemm::gate_times(params.first, at_most(gate, params.limit), clamped + params.up_offset);
}

// `row` counts as a tile does, where 8 rows of gate and 8 of up alternate.
__device__ inline float bias_of(const GroupedParams& params, int expert, int row) {
  const gemm::Params& first = params.first;
  if (first.gated) row = row / 16 * 8 + row % 8 + row / 8 % 2 * (first.n / 2);
  const uint16_t bits =
      static_cast<const uint16_t*>(first.bias)[expert * params.bias_stride + lesser(row, first.n - 1)];
  return first.fp16 ? __half2float(__ushort_as_half(bits)) : __bfloat162float(__ushort_as_bfloat16(bits));
}

__device__ inline float factor_of(const GroupedParams& params, const GroupedTile& tile, int token) {
  return __ldcg(params.factors + lesser(tile.origin.token + token, tile.origin.token_end - 1));
}

// With no branch.
__device__ inline void store_if(bool exists, void* to, uint4 bits) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
               "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "r"(int{exists})
               : "memory");
}

// kThreads copy kTokens swizzled rows of kRowBytes from shared memory, to the tile's tokens from `first_token` and the
// output's rows from `first_byte`.
template <int kThreads, int kTokens, int kRowBytes>
__device__ __forceinline__ void copy_out(const GroupedParams& params, uint32_t from, const GroupedTile& tile,
                                         int first_token, int first_byte) {
  constexpr int kVectors = kRowBytes / 16, kAtOnce = kThreads / kVectors, kCopies = ceil_div(kTokens, kAtOnce);
  const int token = threadIdx.x % kThreads / kVectors, vector = threadIdx.x % kVectors, byte = first_byte + 16 * vector;
  const int row_bytes = params.out_row_bytes;
  const int count = byte < row_bytes ? lesser(kTokens, tile.tokens() - first_token) - token : 0;
  char* to = static_cast<char*>(params.first.out) + int64_t{tile.origin.token + first_token + token} * row_bytes + byte;
  uint4 vectors[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    const int row = (token + i * kAtOnce) % kTokens;
    vectors[i] = ptx::load_shared_16_bytes(from + row * kRowBytes + 16 * (vector ^ row % 8 * kVectors / 8));
  }
#pragma unroll
  for (int i = 0; i < kCopies; ++i, to += int64_t{kAtOnce} * row_bytes) store_if(i * kAtOnce < count, to, vectors[i]);
}

template <class Sums>
struct Store;

// A warpgroup transposes chunks of tokens through two buffers in turn.
template <int kRows, int kTokens>
struct Store<gemm::RowsByTokens<kRows, kTokens>> {
  static constexpr bool kQuantizes = false;

  uint32_t staging;
  int buffer = 0;

  __device__ __forceinline__ void operator()(const GroupedParams& params, float (&sums)[kTokens / 2],
                                             const GroupedTile& tile, int warp) {
    const int lane = ptx::lane();
    if (params.factors) {
      float own[ceil_div(kTokens, 32)];
#pragma unroll
      for (int i = 0; i < ceil_div(kTokens, 32); ++i) own[i] = factor_of(params, tile, 32 * i + lane);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        sums[i] *= __shfl_sync(ptx::kAllLanes, own[i / 16], i % 16 / 4 * 8 + 2 * (lane % 4) + i % 2);
      }
    }
    if (params.first.bias) {
      const int row = tile.origin.row + 16 * warp + lane / 4;
      const float bias[2] = {bias_of(params, tile.expert, row), bias_of(params, tile.expert, row + 8)};
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[i] += bias[i / 2 % 2];
    }
    params.first.gated ? store<true>(params, sums, tile, warp) : store<false>(params, sums, tile, warp);
  }

 private:
  template <bool kGated>
  __device__ __forceinline__ void store(const GroupedParams& params, const float (&sums)[kTokens / 2],
                                        const GroupedTile& tile, int warp) {
    constexpr int kChunk = gemm::TileShape{kRows, kTokens}.chunk_tokens(), kRowBytes = kSlabRowBytes / (1 + kGated);
    static_assert(kTokens % kChunk == 0);
    const int lane = ptx::lane(), warpgroup = warp / 4, token = lane % 8;
    const int swizzled = kGated ? (warp % 4) ^ (token / 2) : (2 * (warp % 4) + lane / 8 % 2) ^ token;
#pragma unroll
    for (int begin = 0; begin < kTokens; begin += kChunk) {
      if (begin >= tile.tokens()) continue;
      const uint32_t chunk = staging + (2 * warpgroup + buffer) * kChunk * kSlabRowBytes;
      buffer ^= 1;
      const auto stage_as = [&]<class Element>(Element) {
#pragma unroll
        for (int eight = 0; eight < kChunk; eight += 8) {
          const float* d = sums + (begin + eight) / 2;
          const uint32_t to = chunk + (eight + token) * kRowBytes + 16 * swizzled;
          if constexpr (kGated) {
            const float low = gate_times(params, d[0], d[2]), high = gate_times(params, d[1], d[3]);
            ptx::store_transposed(to, params.first.fp16 ? pack<Fp16>(low, high) : pack<Bf16>(low, high));
          } else {
            ptx::store_transposed(to, pack<Element>(d[0], d[1]), pack<Element>(d[2], d[3]));
          }
        }
      };
      !kGated&& params.first.fp16 ? stage_as(Fp16{}) : stage_as(Bf16{});
      // One barrier says both that this buffer is written and that the other is free.
      ptx::named_sync(gemm::kFirstWarpgroup + warpgroup, ptx::kWarpgroupThreads);
      copy_out<ptx::kWarpgroupThreads, kChunk, kRowBytes>(params, chunk, tile, begin,
                                                          (tile.origin.row / 64 + warpgroup) * kRowBytes);
    }
  }
};

// Each warp stores its own 16 tokens. With a gate it has a whole block of each, which it rounds to e4m3.
template <int kRows, int kTokens>
struct Store<gemm::TokensByRows<kRows, kTokens>> {
  static_assert(kRows == gemm::OutputBlocks::kRows);
  static constexpr bool kQuantizes = true;
  static constexpr int kCount = kRows / 2;

  uint32_t staging;

  __device__ __forceinline__ void operator()(const GroupedParams& params, float (&sums)[kCount],
                                             const GroupedTile& tile, int warp) const {
    const int lane = ptx::lane();
    if (16 * warp >= tile.tokens()) return;
    if (params.factors) {
      const int token = 16 * warp + lane / 4;
      const float factors[2] = {factor_of(params, tile, token), factor_of(params, tile, token + 8)};
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] *= factors[i / 2 % 2];
    }
    if (params.first.bias) {
#pragma unroll
      for (int first = 0; first < kRows; first += 32) {
        const float own = bias_of(params, tile.expert, tile.origin.row + first + lane);
#pragma unroll
        for (int i = 0; i < 16; ++i)
          sums[first / 2 + i] += __shfl_sync(ptx::kAllLanes, own, i / 4 * 8 + 2 * (lane % 4) + i % 2);
      }
    }
    const uint32_t mine = staging + warp * gemm::warp_staging_bytes(kRows);
    if (params.first.gated) return store_gated(params, sums, tile, warp, mine);
#pragma unroll
    for (int box = 0; box < kRows / 64; ++box) {
      const uint32_t buffer = mine + box % 2 * 16 * kSlabRowBytes;
      params.first.fp16 ? stage<Fp16>(buffer, sums + 32 * box) : stage<Bf16>(buffer, sums + 32 * box);
      __syncwarp();
      copy_out<32, 16, kSlabRowBytes>(params, buffer, tile, 16 * warp, 2 * tile.origin.row + box * kSlabRowBytes);
    }
  }

 private:
  template <class Element>
  __device__ __forceinline__ static void stage(uint32_t buffer, const float* values) {
    const int token = ptx::lane() % 16;
#pragma unroll
    for (int vector = 0; vector < 8; vector += 2) {
      const float* d = values + 4 * vector;
      ptx::store_matrices(
          buffer + token * kSlabRowBytes + 16 * ((vector + ptx::lane() / 16) ^ token % 8),
          {pack<Element>(d[0], d[1]), pack<Element>(d[2], d[3]), pack<Element>(d[4], d[5]), pack<Element>(d[6], d[7])});
    }
  }

  // Going through 16 bits gives the bits of a kernel that rounds at its end.
  __device__ __forceinline__ static void store_gated(const GroupedParams& params, float (&sums)[kCount],
                                                     const GroupedTile& tile, int warp, uint32_t buffer) {
    const int token = ptx::lane() / 4, first_column = tile.origin.row / 2;
    float largest[2] = {}, factors[2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) sums[i] = gate_times(params, sums[i + i / 4 * 4], sums[i + i / 4 * 4 + 4]);
    const auto round_to = [&]<class Element>(Element) {
#pragma unroll
      for (int j = 0; j < kScaleBlock / 8; ++j) {
        float* d = sums + 4 * j;
        const float4 four = unpack<Element>(pack<Element>({d[0], d[1], d[2], d[3]}));
        d[0] = four.x, d[1] = four.y, d[2] = four.z, d[3] = four.w;
      }
    };
    params.first.fp16 ? round_to(Fp16{}) : round_to(Bf16{});
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (first_column + i / 16 * 32 < params.first.n / 2)
        largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(sums[i]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = e4m3_scale_for(fused::across_lanes<4>(largest[half], fused::Larger{}));
      const int place = tile.origin.token + 16 * warp + 8 * half + token;
      const gemm::OutputBlocks& blocks = params.first.out_blocks;
      if (ptx::lane() % 4 == 0 && place < tile.origin.token_end) {
        blocks.scales[place * blocks.token_stride + first_column / kScaleBlock] = scale;
      }
      factors[half] = fast_reciprocal(scale);
    }
#pragma unroll
    for (int j = 0; j < kScaleBlock / 8; ++j) {
      const float* d = sums + 4 * j;
      const uint32_t four = pack_e4m3({factors[0] * d[0], factors[0] * d[1], factors[1] * d[2], factors[1] * d[3]});
      const uint32_t to = buffer + token * kSlabRowBytes + 16 * (j / 2 ^ token) + j % 2 * 8 + 2 * (ptx::lane() % 4);
      ptx::store_shared_2_bytes(to, four), ptx::store_shared_2_bytes(to + 8 * kSlabRowBytes, four >> 16);
    }
    __syncwarp();
    copy_out<32, 16, kSlabRowBytes>(params, buffer, tile, 16 * warp, first_column);
  }
};

}  // namespace fastbackend::experts
