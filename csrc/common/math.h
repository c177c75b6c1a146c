// Integer helpers for host and device.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define FB_ANYWHERE __host__ __device__ inline
#else
#define FB_ANYWHERE inline
#endif

namespace fastbackend {

template <class T>
FB_ANYWHERE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
FB_ANYWHERE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FB_ANYWHERE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FB_ANYWHERE constexpr T clamp(T value, T low, T high) {
  return greater(low, lesser(value, high));
}

FB_ANYWHERE int count_ones(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return std::popcount(bits);
#endif
}

FB_ANYWHERE int trailing_zeros(uint64_t bits) { return count_ones(~bits & bits - 1); }

struct Range {
  int begin, end;

  FB_ANYWHERE int size() const { return end - begin; }
};

// [0, count) cut into runs whose sizes differ by at most one, the longer ones first.
struct EvenParts {
  int size, longer;

  FB_ANYWHERE static EvenParts of(int count, int parts) { return {count / parts, count % parts}; }

  FB_ANYWHERE Range part(int index) const {
    const int begin = index * size + lesser(index, longer);
    return {begin, begin + size + (index < longer)};
  }

  // Of the part that holds `number`.
  FB_ANYWHERE int index_of(int number) const { return greater(number / (size + 1), (number - longer) / size); }
};

// Divides numbers from 0 to 2^31 by a multiplication. A GPU has no divider, and a kernel's start is all latency.
struct Divisor {
  uint32_t multiplier;
  int shift;

  static Divisor of(int value) {
    const int shift = 31 + std::bit_width(static_cast<uint32_t>(value - 1));
    return {static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift, value)), shift};
  }

  FB_ANYWHERE int divide(int number) const { return static_cast<uint32_t>(number) * uint64_t{multiplier} >> shift; }
};

}  // namespace fastbackend
