// Warpgroup MMA: d[64, N] (+)= a[64, 16] * b[N, 16], with 16-bit operands and fp32 accumulators.
// With e4m3 operands the same bytes hold 32 of K, and neither can be transposed.
//
// Thread t holds d[4j + i] = row 16 (t / 32) + (t % 32) / 4 + 8 (i / 2), column 8j + 2 (t % 4) + i % 2.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

namespace fastbackend::ptx {

// A tile in shared memory, as TMA writes it with the 128-byte swizzle: slabs of rows that are 64 elements wide.
struct Operand {
  uint32_t low;

  // `slab_bytes` matters only to a transposed operand, whose N runs across slabs.
  __device__ static Operand at(uint32_t address, int slab_bytes = 16) {
    return {(address & 0x3ffff) >> 4 | static_cast<uint32_t>(slab_bytes) >> 4 << 16};
  }

  __device__ Operand operator+(int bytes) const { return {low + (bytes >> 4)}; }

  __device__ uint64_t descriptor() const {
    constexpr uint64_t kEightRowsApart = 1024 >> 4, kSwizzle128 = 1;
    return kSwizzle128 << 62 | kEightRowsApart << 32 | low;
  }
};

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving uses of these registers across a wgmma fence or wait.
template <int kCount>
__device__ inline void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
__device__ inline void pin(uint32_t (&fragments)[kCount][4]) {
#pragma unroll
  for (auto& a : fragments) asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

// Inline PTX has to spell out every accumulator register, so each width extends the lists of the one before.
#define FB_REGS_8 "%0,%1,%2,%3"
#define FB_REGS_16 FB_REGS_8 ",%4,%5,%6,%7"
#define FB_REGS_32 FB_REGS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FB_REGS_48 FB_REGS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FB_REGS_56 FB_REGS_48 ",%24,%25,%26,%27"
#define FB_REGS_64 FB_REGS_56 ",%28,%29,%30,%31"
#define FB_REGS_72 FB_REGS_64 ",%32,%33,%34,%35"
#define FB_REGS_80 FB_REGS_72 ",%36,%37,%38,%39"
#define FB_REGS_88 FB_REGS_80 ",%40,%41,%42,%43"
#define FB_REGS_96 FB_REGS_88 ",%44,%45,%46,%47"
#define FB_REGS_104 FB_REGS_96 ",%48,%49,%50,%51"
#define FB_REGS_112 FB_REGS_104 ",%52,%53,%54,%55"
#define FB_REGS_120 FB_REGS_112 ",%56,%57,%58,%59"
#define FB_REGS_128 FB_REGS_120 ",%60,%61,%62,%63"
#define FB_REGS_136 FB_REGS_128 ",%64,%65,%66,%67"
#define FB_REGS_144 FB_REGS_136 ",%68,%69,%70,%71"
#define FB_REGS_152 FB_REGS_144 ",%72,%73,%74,%75"
#define FB_REGS_160 FB_REGS_152 ",%76,%77,%78,%79"
#define FB_REGS_168 FB_REGS_160 ",%80,%81,%82,%83"
#define FB_REGS_176 FB_REGS_168 ",%84,%85,%86,%87"
#define FB_REGS_184 FB_REGS_176 ",%88,%89,%90,%91"
#define FB_REGS_192 FB_REGS_184 ",%92,%93,%94,%95"
#define FB_REGS_200 FB_REGS_192 ",%96,%97,%98,%99"
#define FB_REGS_208 FB_REGS_200 ",%100,%101,%102,%103"
#define FB_REGS_216 FB_REGS_208 ",%104,%105,%106,%107"
#define FB_REGS_224 FB_REGS_216 ",%108,%109,%110,%111"
#define FB_REGS_232 FB_REGS_224 ",%112,%113,%114,%115"
#define FB_REGS_240 FB_REGS_232 ",%116,%117,%118,%119"
#define FB_REGS_248 FB_REGS_240 ",%120,%121,%122,%123"
#define FB_REGS_256 FB_REGS_248 ",%124,%125,%126,%127"

#define FB_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FB_OUTS_8 FB_FOUR(0)
#define FB_OUTS_16 FB_OUTS_8, FB_FOUR(4)
#define FB_OUTS_32 FB_OUTS_16, FB_FOUR(8), FB_FOUR(12)
#define FB_OUTS_48 FB_OUTS_32, FB_FOUR(16), FB_FOUR(20)
#define FB_OUTS_56 FB_OUTS_48, FB_FOUR(24)
#define FB_OUTS_64 FB_OUTS_56, FB_FOUR(28)
#define FB_OUTS_72 FB_OUTS_64, FB_FOUR(32)
#define FB_OUTS_80 FB_OUTS_72, FB_FOUR(36)
#define FB_OUTS_88 FB_OUTS_80, FB_FOUR(40)
#define FB_OUTS_96 FB_OUTS_88, FB_FOUR(44)
#define FB_OUTS_104 FB_OUTS_96, FB_FOUR(48)
#define FB_OUTS_112 FB_OUTS_104, FB_FOUR(52)
#define FB_OUTS_120 FB_OUTS_112, FB_FOUR(56)
#define FB_OUTS_128 FB_OUTS_120, FB_FOUR(60)
#define FB_OUTS_136 FB_OUTS_128, FB_FOUR(64)
#define FB_OUTS_144 FB_OUTS_136, FB_FOUR(68)
#define FB_OUTS_152 FB_OUTS_144, FB_FOUR(72)
#define FB_OUTS_160 FB_OUTS_152, FB_FOUR(76)
#define FB_OUTS_168 FB_OUTS_160, FB_FOUR(80)
#define FB_OUTS_176 FB_OUTS_168, FB_FOUR(84)
#define FB_OUTS_184 FB_OUTS_176, FB_FOUR(88)
#define FB_OUTS_192 FB_OUTS_184, FB_FOUR(92)
#define FB_OUTS_200 FB_OUTS_192, FB_FOUR(96)
#define FB_OUTS_208 FB_OUTS_200, FB_FOUR(100)
#define FB_OUTS_216 FB_OUTS_208, FB_FOUR(104)
#define FB_OUTS_224 FB_OUTS_216, FB_FOUR(108)
#define FB_OUTS_232 FB_OUTS_224, FB_FOUR(112)
#define FB_OUTS_240 FB_OUTS_232, FB_FOUR(116)
#define FB_OUTS_248 FB_OUTS_240, FB_FOUR(120)
#define FB_OUTS_256 FB_OUTS_248, FB_FOUR(124)

#define FB_WGMMA_OF(k_and_types, tail, n, operands, accumulate, ...)                                               \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " accumulate                                                        \
               ", 0;"                                                                                              \
               "wgmma.mma_async.sync.aligned.m64n" #n k_and_types " {" FB_REGS_##n "}, " operands ", p, 1, 1" tail \
                                                                                   "; }"                           \
               : FB_OUTS_##n                                                                                       \
               : __VA_ARGS__)

#define FB_WGMMA(n, operands, accumulate, transposed, ...)                                   \
  if constexpr (std::is_same_v<Element, __nv_fp8_e4m3>) {                                    \
    FB_WGMMA_OF("k32.f32.e4m3.e4m3", "", n, operands, accumulate, __VA_ARGS__);              \
  } else if constexpr (std::is_same_v<Element, __nv_bfloat16>) {                             \
    FB_WGMMA_OF("k16.f32.bf16.bf16", ", " transposed, n, operands, accumulate, __VA_ARGS__); \
  } else {                                                                                   \
    FB_WGMMA_OF("k16.f32.f16.f16", ", " transposed, n, operands, accumulate, __VA_ARGS__);   \
  }

#define FB_FROM_SHARED(n, operands, flag)                                                               \
  template <class Element>                                                                              \
  __device__ inline void wgmma(float (&d)[n / 2], Operand a, Operand b, bool accumulate) {              \
    FB_WGMMA(n, operands, flag, "0, 0", "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{accumulate})) \
  }

#define FB_FROM_REGISTERS(n, operands, flag, transposed)                                                     \
  template <class Element, int kTransposedB = 0>                                                             \
  __device__ inline void wgmma(float (&d)[n / 2], const uint32_t (&a)[4], Operand b, bool accumulate) {      \
    FB_WGMMA(n, operands, flag, transposed, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), \
             "r"(int{accumulate}), "n"(kTransposedB))                                                        \
  }

// The arguments after the width number the operands that follow the accumulators.
#define FB_WIDTH(n, a, b, c, d, e, f, g)     \
  FB_FROM_SHARED(n, "%" #a ", %" #b, "%" #c) \
  FB_FROM_REGISTERS(n, "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e, "%" #f, "%" #g)

FB_WIDTH(8, 4, 5, 6, 7, 8, 9, 10)
FB_WIDTH(16, 8, 9, 10, 11, 12, 13, 14)
FB_WIDTH(32, 16, 17, 18, 19, 20, 21, 22)
FB_WIDTH(48, 24, 25, 26, 27, 28, 29, 30)
FB_WIDTH(56, 28, 29, 30, 31, 32, 33, 34)
FB_WIDTH(64, 32, 33, 34, 35, 36, 37, 38)
FB_WIDTH(72, 36, 37, 38, 39, 40, 41, 42)
FB_WIDTH(80, 40, 41, 42, 43, 44, 45, 46)
FB_WIDTH(88, 44, 45, 46, 47, 48, 49, 50)
FB_WIDTH(96, 48, 49, 50, 51, 52, 53, 54)
FB_WIDTH(104, 52, 53, 54, 55, 56, 57, 58)
FB_WIDTH(112, 56, 57, 58, 59, 60, 61, 62)
FB_WIDTH(120, 60, 61, 62, 63, 64, 65, 66)
FB_WIDTH(128, 64, 65, 66, 67, 68, 69, 70)
FB_WIDTH(136, 68, 69, 70, 71, 72, 73, 74)
FB_WIDTH(144, 72, 73, 74, 75, 76, 77, 78)
FB_WIDTH(152, 76, 77, 78, 79, 80, 81, 82)
FB_WIDTH(160, 80, 81, 82, 83, 84, 85, 86)
FB_WIDTH(168, 84, 85, 86, 87, 88, 89, 90)
FB_WIDTH(176, 88, 89, 90, 91, 92, 93, 94)
FB_WIDTH(184, 92, 93, 94, 95, 96, 97, 98)
FB_WIDTH(192, 96, 97, 98, 99, 100, 101, 102)
FB_WIDTH(200, 100, 101, 102, 103, 104, 105, 106)
FB_WIDTH(208, 104, 105, 106, 107, 108, 109, 110)
FB_WIDTH(216, 108, 109, 110, 111, 112, 113, 114)
FB_WIDTH(224, 112, 113, 114, 115, 116, 117, 118)
FB_WIDTH(232, 116, 117, 118, 119, 120, 121, 122)
FB_WIDTH(240, 120, 121, 122, 123, 124, 125, 126)
FB_WIDTH(248, 124, 125, 126, 127, 128, 129, 130)
FB_WIDTH(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace fastbackend::ptx
