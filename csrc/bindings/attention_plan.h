// The checks that planning and attention share.
#pragma once

#include "attention/attention.h"
#include "bindings/arguments.h"

namespace fastbackend::bindings {

attention::Geometry check_geometry(const Argument& query_start, const Argument& seq_lens, int64_t tokens, int64_t heads,
                                   int64_t kv_heads, int64_t head_size, bool causal, int64_t window, bool masked,
                                   bool invariant);

attention::PlanMemory check_plan(const attention::Geometry& geometry, const Argument& seq_lens, TensorView work,
                                 TensorView scratch);

Tensor<2> check_table(const Argument& table, const Argument& seq_lens, uint64_t page_size, const char* page_size_must);

}  // namespace fastbackend::bindings
