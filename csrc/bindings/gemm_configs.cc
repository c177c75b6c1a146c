// What Python asks in order to choose a GEMM's config. Nothing here needs a GPU.
//
// Operands and configs arrive as tuples of their fields, and lists leave as one run of all their fields.
#include <tvm/ffi/container/shape.h>

#include <cstring>

#include "bindings/arguments.h"
#include "gemm/cost.h"
#include "gemm/formats/format.h"
#include "gemm/launches.h"

namespace fastbackend::bindings {
namespace {

using Fields = tvm::ffi::Shape;

int limited(int64_t size) { return clamp<int64_t>(size, 1, kMaxSize); }

gemm::Operands operands_of(const int64_t* fields) {
  return {gemm::Operands::Kind(fields[0]), limited(fields[1]), limited(fields[2]), fields[3] != 0};
}

gemm::Config config_of(const int64_t* fields) {
  const auto at = [&](int i) { return static_cast<int>(clamp<int64_t>(fields[i], -1, kMaxSize)); };
  return {{at(0), at(1)}, at(2), at(3), at(4), at(5)};
}

gemm::Config sound_config(const int64_t* fields, const gemm::Operands& operands) {
  if (const char* reason = gemm::config_problem(config_of(fields), operands)) refuse("config: ", reason);
  return config_of(fields);
}

Fields tile_shapes(Fields operands) {
  std::vector<int64_t> fields;
  for (const auto [rows, tokens] : gemm::all_tiles(operands_of(operands.data())))
    fields.insert(fields.end(), {rows, tokens});
  return fields;
}

// How many kernels each format has.
Fields format_sizes() {
  std::vector<int64_t> sizes;
  for (const gemm::Format& format : gemm::formats()) sizes.push_back(format.tiles.size());
  return sizes;
}

Optional<tvm::ffi::String> config_problem(Fields config, Fields operands) {
  const char* problem = gemm::config_problem(config_of(config.data()), operands_of(operands.data()));
  if (!problem) return std::nullopt;
  return tvm::ffi::String(problem);
}

bool holds_output_blocks(Fields config, Fields operands_in) {
  const gemm::Operands operands = operands_of(operands_in.data());
  return gemm::holds_output_blocks(sound_config(config.data(), operands), operands);
}

int max_stages(int rows, int tokens, Fields operands, int splits, bool half_sm) {
  return gemm::max_stages({rows, tokens}, operands_of(operands.data()), splits, half_sm);
}

Fields fields_of(const std::vector<gemm::Config>& configs) {
  std::vector<int64_t> fields;
  for (const auto& [tile, splits, multicast, stages, tail] : configs) {
    fields.insert(fields.end(), {tile.rows, tile.tokens, splits, multicast, stages, tail});
  }
  return fields;
}

Fields ranked_configs(int64_t m, Fields operands, int sms) {
  return fields_of(gemm::ranked_configs({operands_of(operands.data()), limited(m), sms}));
}

Fields likeliest_config(int64_t m, Fields operands, int sms) {
  return fields_of({gemm::likeliest_config({operands_of(operands.data()), limited(m), sms})});
}

Fields config_for_output_blocks(int64_t m, Fields operands, int sms) {
  const auto config = gemm::config_for_output_blocks({operands_of(operands.data()), limited(m), sms});
  return config ? fields_of({*config}) : Fields{};
}

int deepened_stages(Fields config, int64_t m, Fields operands_in, int sms) {
  const gemm::Operands operands = operands_of(operands_in.data());
  return gemm::deepened_stages(sound_config(config.data(), operands), operands, limited(m), sms);
}

// For the fit. `constants` replace the first of `CostModel`, and a row of `cases` is M, operands and a config.
void estimate(TensorView constants_in, TensorView cases_in, int sms, TensorView times_in) {
  constexpr DLDataType kFp64{kDLFloat, 64, 1};
  const Argument constants("constants", constants_in), cases("cases", cases_in), times("times", times_in);
  cases.of_type({kInt64}).shaped({kAnySize, 11}, "[cases, 11]").dense_rows();
  constants.of_type({kFp64}).beside(cases).shaped({kAnySize}, "[constants]").dense_rows();
  times.like(constants).shaped({cases.size(0)}, "[cases]").dense_rows();
  require(!cases.on_gpu(), "cases must be on the CPU");
  gemm::CostModel model{};
  std::memcpy(static_cast<void*>(&model), constants.data(), lesser(sizeof(model), constants.size(0) * sizeof(double)));
  for (int64_t i = 0; i < cases.size(0); ++i) {
    const int64_t* row = cases.data<int64_t>() + i * cases_in.stride(0);
    const gemm::Operands operands = operands_of(row + 1);
    times.data<double>()[i] = gemm::estimate(model, sound_config(row + 5, operands), {operands, limited(row[0]), sms});
  }
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_tile_shapes, tile_shapes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_format_sizes, format_sizes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_config_problem, config_problem);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_holds_output_blocks, holds_output_blocks);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_ranked_configs, ranked_configs);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_likeliest_config, likeliest_config);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_config_for_output_blocks, config_for_output_blocks);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_deepened_stages, deepened_stages);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_max_stages, max_stages);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gemm_estimate, estimate);

}  // namespace fastbackend::bindings
