// Host side of a launch: tensor maps, kernel attributes and PDL.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <atomic>

#include "common/tensor.h"

namespace fastbackend {

constexpr int kMaxSharedBytes = 227 * 1024;

// Throws on failure.
void check_cuda(cudaError_t status, const char* action);

int sm_count(int device);
Chip chip_of(int device);

// One dimension of a 16-bit tensor: its length, its stride in elements and the length of the box that TMA copies.
struct Dimension {
  int64_t size = 1;
  int64_t stride = 0;
  int box = 1;
};

// How a box lies in shared memory.
enum class Box {
  kDense,   // rows of 64 or 128 bytes get the swizzle of that width, and any others none
  kInSlab,  // shorter rows too lie as a slab's do, and the rest of each is left as it was
  kWords,   // sizes, strides and coordinates count 8-byte words, so a row can have up to 2048 bytes
};

// Innermost first.
//
// Strides need not nest, although a comment in cuda.h says that each must span the dimensions before it. The order of
// the dimensions sets how a box is laid out in shared memory, so it is not free to follow the strides. TMA forms an
// address as the sum of each coordinate times its stride, and checks each coordinate against its own size. The encoder
// checks only alignment and range, and would report a stricter rule as an error here rather than give a wrong copy.
CUtensorMap tensor_map(void* data, const std::array<Dimension, 4>& dimensions, Box layout = Box::kDense);

struct Grid {
  int blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

void launch_kernel(const void* kernel, std::atomic<uint64_t>& prepared_devices, Grid grid, const void* params,
                   Queue queue);

// Every kernel can be launched early, while its predecessor runs, and must call `wait_for_previous_kernel`.
template <auto kKernel, class Params>
void launch(Grid grid, const Params& params, Queue queue) {
  static_assert(std::is_invocable_v<decltype(kKernel), Params>);
  static std::atomic<uint64_t> prepared_devices;
  launch_kernel(reinterpret_cast<const void*>(kKernel), prepared_devices, grid, &params, queue);
}

}  // namespace fastbackend
