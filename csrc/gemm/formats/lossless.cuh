// bf16 in 12 bits, with every bit kept. A weight keeps its low byte. Its high byte becomes the sign, and a 3-bit offset
// from a base that the 64 weights of a granule's row share.
//
//   Bytes   Of        Hold
//   512     granule   the low bytes, 16 for each lane
//   256     granule   signs and offsets, two words for each lane
//   8       header    the rows' bases
//   8       header    up to four escapes and then zeros, or kListed and the start in `extra` of a list that a zero ends
//
// An escape is a weight whose offset does not fit: 9 bits of its place, and the 7 in which it differs from its base.
#pragma once

#include "gemm/formats/decoded.cuh"

namespace fastbackend::gemm {

struct LosslessCode {
  using Element = Bf16;
  static constexpr Granules kGranules = Granules::of(Operands::kLossless, 0);
  static constexpr uint32_t kListed = twice(0x80);  // two escapes that change nothing

  struct Header {
    uint32_t base;
    uint32_t at, escapes;  // the first two
  };

  struct Granule {
    Header header;
    uint4 low;
    uint2 codes;
    uint32_t high[4];  // a word for each MMA

    __device__ void pin() { ptx::pin(low.x), ptx::pin(low.y), ptx::pin(low.z), ptx::pin(low.w); }
  };

  __device__ __forceinline__ static Header load_header(uint32_t at) {
    return {ptx::load_shared_byte(at + ptx::lane() / 4), at, ptx::load_shared_4_bytes(at + 8)};
  }

  __device__ __forceinline__ static Granule load(uint32_t at, Header header) {
    const int lane = ptx::lane();
    return {header, ptx::load_shared_16_bytes(at + 16 * lane), ptx::load_shared_8_bytes(at + 512 + 8 * lane)};
  }

  // Every lane runs this, and the shifts leave nothing for any but the one word that it is meant for.
  __device__ __forceinline__ static void correct(uint32_t (&high)[4], uint32_t escape) {
    const uint32_t bit = (escape >> 4 & 0xff8) - 128 * ptx::lane();
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint64_t flip = ptx::shift_left(escape & 0x7f, bit - 32 * i);
      high[i] ^= flip, high[i + 1] ^= flip >> 32;
    }
  }

  // `rest` is a header's last four bytes.
  __device__ __forceinline__ static void correct_rest(const Params& params, Granule& granule, uint32_t rest) {
    if (granule.header.escapes != kListed) return correct(granule.high, rest), correct(granule.high, rest >> 16);
    const auto* list = static_cast<const uint16_t*>(params.packing.extra);
#pragma unroll 1
    for (; rest < params.packing.extra_bytes / 2 && list[rest] != 0; ++rest) correct(granule.high, list[rest]);
  }

  __device__ __forceinline__ static void prepare(const Params& params, Granule (&pair)[2]) {
#pragma unroll
    for (Granule& granule : pair) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t codes = i < 2 ? granule.codes.x : granule.codes.y;
        granule.high[i] = (__funnelshift_l(codes, codes, i % 2 * 4) & 0x87878787) + granule.header.base * 0x01010101;
      }
    }
    // A branch costs more than an escape that changes nothing, so the two granules go together.
    auto& [first, second] = pair;
    const uint32_t escapes = first.header.escapes | second.header.escapes;
    if (!__any_sync(ptx::kAllLanes, escapes)) return;
    const bool more = __any_sync(ptx::kAllLanes, escapes >> 16);
    correct(first.high, first.header.escapes), correct(second.high, second.header.escapes);
    if (!more) return;
    const uint2 rest = {ptx::load_shared_4_bytes(first.header.at + 12),
                        ptx::load_shared_4_bytes(second.header.at + 12)};
    correct(first.high, first.header.escapes >> 16), correct(second.high, second.header.escapes >> 16);
    if (!__any_sync(ptx::kAllLanes, rest.x | rest.y)) return;
    correct_rest(params, first, rest.x), correct_rest(params, second, rest.y);
    __syncwarp();
  }

  __device__ __forceinline__ static uint4 decode(const Granule& granule, int word) {
    const uint2 low = word ? uint2{granule.low.z, granule.low.w} : uint2{granule.low.x, granule.low.y};
    const uint32_t* high = granule.high + 2 * word;
    return {__byte_perm(low.x, high[0], 0x5140), __byte_perm(low.x, high[0], 0x7362),
            __byte_perm(low.y, high[1], 0x5140), __byte_perm(low.y, high[1], 0x7362)};
  }
};

struct LosslessFormat : DecodedFormat<Operands::kLossless, 0> {
  static constexpr TileShape kTiles[] = {
      {64, 8},    {64, 16},   {64, 32},   {64, 48},   {64, 64},   {64, 80},   {64, 96},   {64, 112},
      {64, 128},  {128, 8},   {128, 16},  {128, 32},  {128, 48},  {128, 64},  {128, 80},  {128, 96},
      {128, 112}, {128, 128}, {128, 144}, {128, 160}, {128, 176}, {128, 192}, {128, 208}, {128, 224},
      {128, 240}, {128, 256}, {192, 64},  {192, 80},  {192, 96},  {192, 112}, {192, 128}, {192, 144},
      {192, 160}, {192, 176}, {192, 192}, {256, 16},  {256, 32},  {256, 64},
  };

  template <int kRows, int kTokens>
  __device__ __forceinline__ static void multiply(const Params& params, float (&sums)[kTokens / 2], const Run& run,
                                                  TileOrigin, Ring& ring, int warp) {
    multiply_decoded<LosslessFormat, LosslessCode, kRows, kTokens>(params, sums, run, ring, warp);
  }
};

}  // namespace fastbackend::gemm
