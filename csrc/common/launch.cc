#include "common/launch.h"

#include <stdexcept>
#include <string>

namespace fastbackend {

namespace {

// Found at run time, so that the library loads on a machine without a driver.
auto tensor_map_encoder() {
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
               "finding cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  return encode;
}

void prepare(const void* kernel) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  kMaxSharedBytes - static_cast<int>(attributes.sharedSizeBytes)),
             "raising the shared-memory limit");
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "allowing wide clusters");
  // Kernels can share an SM only if they agree on how it divides L1 from shared memory.
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
      "choosing the shared-memory carve-out");
}

}  // namespace

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status));
}

int sm_count(int device) {
  thread_local int counted = -1, count;
  if (device != counted) {
    check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "counting SMs");
    counted = device;
  }
  return count;
}

Chip chip_of(int device) {
  thread_local int identified = -1, major, minor;
  if (device != identified) {
    check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "identifying the GPU");
    check_cuda(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device), "identifying the GPU");
    identified = device;
  }
  return minor != 0 ? Chip::kOther : major == 9 ? Chip::kHopper : major == 10 ? Chip::kBlackwell : Chip::kOther;
}

CUtensorMap tensor_map(void* data, const std::array<Dimension, 4>& dimensions, Box layout) {
  const bool in_words = layout == Box::kWords;
  cuuint64_t sizes[4], strides[4];
  cuuint32_t box[4];
  const cuuint32_t every_element[4] = {1, 1, 1, 1};
  for (int i = 0; i < 4; ++i) {
    sizes[i] = dimensions[i].size;
    // The stride of a dimension of length 1 is arbitrary, but the encoder still checks it.
    strides[i] = dimensions[i].size == 1 ? 16 : (in_words ? 8 : 2) * dimensions[i].stride;
    box[i] = dimensions[i].box;
  }
  const CUtensorMapSwizzle swizzle = in_words                                           ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : layout == Box::kInSlab || box[0] == kSlabColumns ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box[0] == kSlabColumns / 2                       ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                                        : CU_TENSOR_MAP_SWIZZLE_NONE;
  const CUtensorMapDataType type = in_words ? CU_TENSOR_MAP_DATA_TYPE_UINT64 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const CUresult status =
      tensor_map_encoder()(&map, type, 4, data, sizes, strides + 1, box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE,
                           swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled failed: " + std::to_string(status));
  return map;
}

void launch_kernel(const void* kernel, std::atomic<uint64_t>& prepared_devices, Grid grid, const void* params,
                   Queue queue) {
  const uint64_t device_bit = queue.device < 64 ? uint64_t{1} << queue.device : 0;
  if (!(prepared_devices & device_bit)) {
    prepare(kernel);
    prepared_devices |= device_bit;
  }
  cudaLaunchAttribute attributes[2] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = queue.early;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = dim3(grid.blocks),
                                     .blockDim = dim3(grid.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                     .stream = static_cast<cudaStream_t>(queue.stream),
                                     .attrs = attributes,
                                     .numAttrs = grid.cluster > 1 ? 2u : 1u};
  void* arguments[] = {const_cast<void*>(params)};
  check_cuda(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace fastbackend
