// How the bindings describe tensors and streams to the kernels' host code.
#pragma once

#include <cstdint>

namespace fastbackend {

enum class Dtype { kBf16, kFp16, kFp32 };

enum class Chip { kHopper, kBlackwell, kOther };

// Tiles in shared memory are slabs of rows that are one 128-byte swizzle wide.
constexpr int kSlabColumns = 64;
constexpr int kSlabRowBytes = 128;

// A block scale of e4m3 values covers this many of K, which is one row of a slab.
constexpr int kScaleBlock = 128;

// Strides count elements. The last dimension is contiguous.
template <int kRank>
struct Tensor {
  void* data;
  int64_t size[kRank];
  int64_t stride[kRank];
};

// TMA does not care what it copies, so a pair of e4m3 values goes as one 16-bit element.
template <int kRank>
Tensor<kRank> in_pairs(Tensor<kRank> tensor) {
  tensor.size[kRank - 1] /= 2;
  for (int i = 0; i + 1 < kRank; ++i) tensor.stride[i] /= 2;
  return tensor;
}

// A value of an e4m3 cache stands for itself times its scale. A null scale is 1.
struct CacheScales {
  bool e4m3;
  const float *k, *v;
};

struct Queue {
  int device;
  void* stream;
  bool early = true;  // a kernel may start while the one before it runs
};

}  // namespace fastbackend
