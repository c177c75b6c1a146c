// Whether two strided tensors have a byte in common.
#pragma once

#include <tvm/ffi/container/tensor.h>

#include <algorithm>
#include <span>
#include <vector>

namespace fastbackend::bindings {

// From `least` to `most` steps of `bytes` each.
struct Steps {
  int64_t bytes, least, most;
};

// Whether some number of each kind of step, given longest first, adds up to `distance`. For views of one buffer, each
// kind leaves one or two numbers to try. A search that uses up its `patience` says yes.
inline bool can_cover(std::span<const Steps> kinds, int64_t distance, int& patience) {
  if (kinds.empty()) return distance == 0;
  int64_t rest_least = 0, rest_most = 0;
  for (const Steps& rest : kinds.subspan(1)) rest_least += rest.least * rest.bytes, rest_most += rest.most * rest.bytes;
  const auto [bytes, least, most] = kinds[0];
  for (int64_t count = std::max(least, (distance - rest_most) / bytes);
       count <= most && distance - count * bytes >= rest_least; ++count) {
    if (--patience < 0 || can_cover(kinds.subspan(1), distance - count * bytes, patience)) return true;
  }
  return false;
}

// Strides must not be negative, and torch's never are.
inline bool share_memory(tvm::ffi::TensorView a, tvm::ffi::TensorView b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const auto start = [](auto tensor) { return reinterpret_cast<int64_t>(tensor.data_ptr()) + tensor.byte_offset(); };
  const auto for_each_dimension = [](auto tensor, auto use) {
    const int64_t element = tensor.dtype().bits / 8;
    use(1, element - 1);
    for (int i = 0; i < tensor.ndim(); ++i) use(tensor.stride(i) * element, tensor.size(i) - 1);
  };
  const int64_t distance = start(b) - start(a);
  int64_t span = 0;
  for_each_dimension(distance >= 0 ? a : b, [&](int64_t bytes, int64_t steps) { span += bytes * steps; });
  if (std::abs(distance) > span) return false;

  // A byte of both is reached by steps forward through `a`, and then back through `b` to its start.
  std::vector<Steps> kinds;
  const auto add = [&](int64_t bytes, int64_t least, int64_t most) {
    if (bytes == 0) return;
    auto kind = std::ranges::lower_bound(kinds, bytes, std::greater{}, &Steps::bytes);
    if (kind == kinds.end() || kind->bytes != bytes) kind = kinds.insert(kind, {bytes, 0, 0});
    kind->least += least, kind->most += most;
  };
  for_each_dimension(a, [&](int64_t bytes, int64_t steps) { add(bytes, 0, steps); });
  for_each_dimension(b, [&](int64_t bytes, int64_t steps) { add(bytes, -steps, 0); });
  int patience = 1 << 22;
  return can_cover(kinds, distance, patience);
}

}  // namespace fastbackend::bindings
