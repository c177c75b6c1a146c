#include "bindings/arguments.h"

#include <algorithm>
#include <string>

#include "bindings/overlap.h"

namespace fastbackend::bindings {
namespace {

template <class Values, class Describe>
std::string join(const Values& values, const char* separator, Describe describe) {
  std::string text;
  for (const auto& value : values) text += (text.empty() ? "" : separator) + std::string(describe(value));
  return text;
}

std::string describe_size(int64_t size) { return size == kAnySize ? "any" : std::to_string(size); }
std::string describe_type(DLDataType type) { return tvm::ffi::DLDataTypeToString(type); }

std::string describe_device(DLDevice device) {
  return device.device_type == kDLCUDA ? "cuda:" + std::to_string(device.device_id) : "cpu";
}

}  // namespace

const Argument& Argument::floating() const { return !on_gpu() && dtype() == kFp32 ? *this : of_type({kBf16, kFp16}); }

const Argument& Argument::of_type(std::initializer_list<DLDataType> allowed) const {
  if (std::ranges::none_of(allowed, [&](DLDataType type) { return type == dtype(); })) {
    refuse(name_, " must be ", join(allowed, " or ", describe_type), ", got ", describe_type(dtype()));
  }
  return *this;
}

const Argument& Argument::beside(const Argument& other) const {
  if (on_gpu() != other.on_gpu() || (on_gpu() && device() != other.device())) {
    refuse(name_, " must be on the device of ", other.name_, ", ", describe_device(other.tensor_.device()), ", got ",
           describe_device(tensor_.device()));
  }
  return *this;
}

const Argument& Argument::like(const Argument& other) const {
  if (dtype() != other.dtype()) {
    refuse(name_, " must have the dtype of ", other.name_, ", ", describe_type(other.dtype()), ", got ",
           describe_type(dtype()));
  }
  return beside(other);
}

const Argument& Argument::shaped(std::initializer_list<int64_t> sizes, const char* meaning) const {
  const auto shape = tensor_.shape();
  if (!std::ranges::equal(sizes, shape, [](int64_t want, int64_t got) { return want == kAnySize || want == got; })) {
    refuse(name_, " must have shape ", meaning, " = [", join(sizes, ", ", describe_size), "], got [",
           join(shape, ", ", describe_size), "]");
  }
  for (const int64_t size : shape) require(size <= kMaxSize, name_, " must have sizes of at most 2^30, got ", size);
  return *this;
}

const Argument& Argument::dense_rows() const {
  require(tensor_.numel() == 0 || size(-1) == 1 || tensor_.stride(-1) == 1, name_,
          " must be contiguous in its last dimension, got a stride of ", tensor_.stride(-1));
  return *this;
}

const Argument& Argument::aligned_rows() const {
  dense_rows();
  if (tensor_.numel() == 0) return *this;
  const auto offset = reinterpret_cast<uintptr_t>(data()) % 16;
  require(offset == 0, name_, " must be aligned to 16 bytes, got an address ", offset, " past that");
  for (int i = 0; i + 1 < tensor_.ndim(); ++i) {
    const int64_t bytes = tensor_.stride(i) * dtype().bits / 8;
    require(size(i) == 1 || bytes % 16 == 0, name_, " must have rows aligned to 16 bytes, got a stride of ", bytes,
            " bytes in dimension ", i);
  }
  return *this;
}

const Argument& Argument::writable() const {
  // Each dimension must step over all that the ones with shorter strides span.
  for (int i = 0; tensor_.numel() > 0 && i < tensor_.ndim(); ++i) {
    int64_t span = 1;
    for (int j = 0; j < tensor_.ndim(); ++j) {
      if (j != i && tensor_.stride(j) <= tensor_.stride(i)) span += (size(j) - 1) * tensor_.stride(j);
    }
    require(size(i) == 1 || tensor_.stride(i) >= span, name_, " must not have overlapping rows: dimension ", i,
            " needs a stride of at least ", span, ", got ", tensor_.stride(i));
  }
  return *this;
}

const Argument& Argument::apart_from(const Argument& other) const {
  require(!share_memory(tensor_, other.tensor_), name_, " must not share memory with ", other.name_);
  return *this;
}

const Argument& Argument::apart_from(const char* name, Optional<TensorView> other) const {
  return other ? apart_from({name, *other}) : *this;
}

OnDeviceOf::OnDeviceOf(const Argument& tensor) : device_(tensor.device()) {
  check_cuda(cudaGetDevice(&previous_), "reading the current device");
  thread_local int checked = -1;
  if (device_ == checked && device_ == previous_) return;
  require(chip_of(device_) != Chip::kOther, tensor.name(),
          " must be on a GPU of compute capability 9.0 (H100, H200) or 10.0 (B200)");
  // Also when it is current already: on a new thread this is what binds the context that tensor maps need.
  check_cuda(cudaSetDevice(device_), "selecting the device");
  checked = device_;
}

OnDeviceOf::~OnDeviceOf() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

CacheScales check_caches(const Argument& k_cache, const Argument& v_cache, Optional<TensorView> k_scale,
                         Optional<TensorView> v_scale, const Argument& rows, int64_t kv_heads) {
  constexpr const char* kMeaning = "[pages, page_size, kv_heads, D]";
  const bool e4m3 = k_cache.dtype() == kE4m3;
  const int vector = e4m3 ? 16 : 8;
  require(rows.size(2) > 0 && rows.size(2) % vector == 0, rows.name(), " must have a head size that is a multiple of ",
          vector, e4m3 ? " with an e4m3 cache" : "", ", got ", rows.size(2));
  e4m3 ? k_cache.beside(rows) : k_cache.like(rows);
  k_cache.shaped({kAnySize, kAnySize, kv_heads, rows.size(2)}, kMeaning).aligned_rows();
  v_cache.like(e4m3 ? k_cache : rows)
      .shaped({k_cache.size(0), k_cache.size(1), k_cache.size(2), rows.size(2)}, kMeaning)
      .aligned_rows();
  const auto check_scale = [&](const char* name, Optional<TensorView> scale) {
    require(e4m3 || !scale, name, " must be None unless the cache is float8_e4m3fn");
    return scale ? check_one_scale({name, *scale}, rows) : nullptr;
  };
  return {e4m3, check_scale("k_scale", k_scale), check_scale("v_scale", v_scale)};
}

float* check_one_scale(const Argument& scale, const Argument& owner) {
  require(scale.elements() == 1, scale.name(), " must have one element, got ", scale.elements());
  return scale.beside(owner).of_type({kFp32}).data<float>();
}

}  // namespace fastbackend::bindings
