// What Python asks in order to choose a GEMM's config. Nothing here needs a GPU.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>

#include "bindings/arguments.h"
#include "gemm/cost.h"

namespace fastbackend::bindings {
namespace {

tvm::ffi::Array<tvm::ffi::Array<int>> tile_shapes() {
  tvm::ffi::Array<tvm::ffi::Array<int>> shapes;
  for (const auto [rows, tokens] : gemm::all_tiles()) shapes.push_back({rows, tokens});
  return shapes;
}

Optional<tvm::ffi::String> config_problem(int rows, int tokens, int splits, int multicast, int stages, int tail) {
  const char* problem = gemm::config_problem({{rows, tokens}, splits, multicast, stages, tail});
  if (!problem) return std::nullopt;
  return tvm::ffi::String(problem);
}

int max_stages(int rows, int tokens, int splits, bool half_sm) {
  return gemm::max_stages({rows, tokens}, splits, half_sm);
}

gemm::Sizes sizes_of(int64_t m, int64_t n, int64_t k, int sms) {
  const auto limited = [](int64_t size) { return static_cast<int>(clamp<int64_t>(size, 1, kMaxSize)); };
  return {limited(m), limited(n), limited(k), sms};
}

// The six fields of each config in turn.
tvm::ffi::Shape ranked_configs(int64_t m, int64_t n, int64_t k, int sms) {
  std::vector<int64_t> fields;
  for (const auto& [tile, splits, multicast, stages, tail] : gemm::ranked_configs(sizes_of(m, n, k, sms))) {
    fields.insert(fields.end(), {tile.rows, tile.tokens, splits, multicast, stages, tail});
  }
  return fields;
}

int deepened_stages(int rows, int tokens, int splits, int multicast, int stages, int tail, int64_t m, int64_t n,
                    int64_t k, int sms) {
  const gemm::Config config = {{rows, tokens}, splits, multicast, stages, tail};
  if (const char* reason = gemm::config_problem(config)) refuse("config: ", reason);
  return gemm::deepened_stages(config, sizes_of(m, n, k, sms));
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_tile_shapes, tile_shapes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_config_problem, config_problem);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_ranked_configs, ranked_configs);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_deepened_stages, deepened_stages);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_max_stages, max_stages);

}  // namespace fastbackend::bindings
