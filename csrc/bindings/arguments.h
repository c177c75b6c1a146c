// Checks tensors that arrive through tvm-ffi. Every failure is a ValueError that names the argument and the limit.
//
// CPU tensors get the same checks, and may also be fp32. An entry point returns whether it launched a kernel.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <initializer_list>
#include <sstream>

#include "common/launch.h"

namespace fastbackend::bindings {

using tvm::ffi::Optional;
using tvm::ffi::TensorView;

constexpr DLDataType kBf16{kDLBfloat, 16, 1}, kFp16{kDLFloat, 16, 1}, kFp32{kDLFloat, 32, 1};
constexpr DLDataType kE4m3{kDLFloat8_e4m3fn, 8, 1}, kInt32{kDLInt, 32, 1}, kInt64{kDLInt, 64, 1};
constexpr DLDataType kUint8{kDLUInt, 8, 1};

// Sizes leave room for a tile's overhang in 32-bit arithmetic.
constexpr int64_t kMaxSize = int64_t{1} << 30;
constexpr int64_t kAnySize = -1;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw tvm::ffi::Error("ValueError", message.str(), "");
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) [[unlikely]]
    refuse(parts...);
}

class Argument {
 public:
  Argument(const char* name, TensorView tensor) : name_(name), tensor_(tensor) {}

  int64_t size(int dimension) const { return tensor_.size(dimension); }
  int rank() const { return tensor_.ndim(); }
  int64_t elements() const { return tensor_.numel(); }
  DLDataType dtype() const { return tensor_.dtype(); }
  bool on_gpu() const { return tensor_.device().device_type == kDLCUDA; }
  int device() const { return tensor_.device().device_id; }

  template <class T = void>
  T* data() const {
    return reinterpret_cast<T*>(static_cast<char*>(tensor_.data_ptr()) + tensor_.byte_offset());
  }

  // bf16 or fp16, or fp32 on the CPU.
  const Argument& floating() const;
  const Argument& of_type(std::initializer_list<DLDataType> allowed) const;
  const Argument& beside(const Argument& other) const;
  const Argument& like(const Argument& other) const;
  const Argument& shaped(std::initializer_list<int64_t> sizes, const char* meaning) const;

  // The last dimension is contiguous.
  const Argument& dense_rows() const;
  // Also, every row starts on a 16-byte boundary.
  const Argument& aligned_rows() const;
  // No two elements share an address.
  const Argument& writable() const;
  // Shares no memory with `other`. They may have any rank and strides, and be interleaved in one buffer.
  const Argument& apart_from(const Argument& other) const;
  const Argument& apart_from(const char* name, Optional<TensorView> other) const;

  Dtype element() const { return dtype() == kBf16 ? Dtype::kBf16 : dtype() == kFp16 ? Dtype::kFp16 : Dtype::kFp32; }

  template <int kRank>
  Tensor<kRank> view() const {
    Tensor<kRank> view{data()};
    for (int i = 0; i < kRank; ++i) view.size[i] = tensor_.size(i), view.stride[i] = tensor_.stride(i);
    return view;
  }

  const char* name() const { return name_; }

 private:
  const char* name_;
  TensorView tensor_;
};

// Makes a tensor's GPU current while it lives, and gives the caller's stream on it.
class OnDeviceOf {
 public:
  explicit OnDeviceOf(const Argument& tensor);
  ~OnDeviceOf();

  Queue queue() const { return {device_, TVMFFIEnvGetStream(kDLCUDA, device_)}; }

 private:
  int device_, previous_;
};

// The checks that attention and the cache writes share. `rows` is q or k.
CacheScales check_caches(const Argument& k_cache, const Argument& v_cache, Optional<TensorView> k_scale,
                         Optional<TensorView> v_scale, const Argument& rows, int64_t kv_heads);

// An fp32 tensor of one element on the device of `owner`.
float* check_one_scale(const Argument& scale, const Argument& owner);

}  // namespace fastbackend::bindings
