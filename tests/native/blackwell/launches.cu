// Runs the library's host code for a Blackwell GPU of a few SMs, and records the launch instead of making it.
#include <dlfcn.h>

#include <cstring>

#include "attention/attention.cu"
#include "attention/plan/items.h"
#include "attention/plan/planner.h"
#include "attention/sm100/kernel.cuh"
#include "gemm/gemm.cu"
#include "gemm/launches.cc"
#include "gemm/sm100/kernel.cuh"

using namespace fastbackend;

// launches.py mirrors this, and the layout of a recorded tensor map.
struct Launch {
  const char* kernel;
  Grid grid;
  size_t params_bytes;
  int64_t params[256];
};
static_assert(sizeof(gemm::Params) <= sizeof(Launch::params));

static Launch* recording;

namespace fastbackend {

int sm_count(int device) { return device; }
Chip chip_of(int) { return Chip::kBlackwell; }

CUtensorMap tensor_map(void* data, const std::array<Dimension, 4>& dimensions, Box) {
  int64_t words[16] = {-reinterpret_cast<int64_t>(data)};
  for (int i = 0; i < 4; ++i) {
    words[1 + i] = dimensions[i].size, words[5 + i] = dimensions[i].stride, words[9 + i] = dimensions[i].box;
  }
  return std::bit_cast<CUtensorMap>(words);
}

void launch_kernel(const void* kernel, std::atomic<uint64_t>&, Grid grid, const void* params, Queue) {
  Dl_info symbol;
  dladdr(kernel, &symbol);
  recording->kernel = symbol.dli_sname, recording->grid = grid;
  std::memcpy(recording->params, params, recording->params_bytes);
}

std::span<const gemm::Format> gemm::formats() { return {}; }
template <class Element, class Stored, class Mask>
void attention::launch_sm90(const Params&, Width, Queue) {}

}  // namespace fastbackend

static_assert(greater(sizeof(gemm::Params), sizeof(attention::Params)) <= sizeof(Launch::params));

// `tensors` are x, weight, bias and out.
extern "C" void record_gemm(Launch* launch, void* const* tensors, int sms, int m, int n, int k, int out_stride,
                            int gated) {
  recording = launch, launch->params_bytes = sizeof(gemm::Params);
  gemm::run({.operands = {gemm::Operands::kSixteenBits, n, k},
             .dtype = Dtype::kBf16,
             .x = {tensors[0], {m, k}, {k, 1}},
             .weight = {tensors[1], {n, k}, {k, 1}},
             .out = {tensors[3], {m, gated ? n / 2 : n}, {out_stride, 1}},
             .bias = tensors[2],
             .gate = gemm::Gate{gated},
             .constant_weight = true},
            {}, {sms});
}

struct OneThread {
  template <class Body>
  FB_ANYWHERE void each(int count, Body body) const {
    for (int i = 0; i < count; ++i) body(i);
  }

  FB_ANYWHERE void add(uint32_t& total, uint32_t value) const { total += value; }
  FB_ANYWHERE uint32_t take(uint32_t& total, uint32_t value) const { return (total += value) - value; }
  FB_ANYWHERE void raise(uint32_t& most, uint32_t value) const { most = greater(most, value); }
  FB_ANYWHERE void lower(uint32_t& least, uint32_t value) const { least = lesser(least, value); }
};

// `tensors` are q, k_cache, v_cache, block_table, out, lse, sinks, work and scratch. Plans into `work`, and returns
// the bytes of its wide list up to the end of the last item.
extern "C" int record_attention(Launch* launch, void* const* tensors, int sms, int requests, const int* query_start,
                                const int* seq_lens, int heads, int size, int page, int columns, int window,
                                int scratch_floats, void* work, int work_bytes) {
  using namespace attention;
  recording = launch, launch->params_bytes = sizeof(Params);
  const int tokens = query_start[requests];
  const Geometry geometry{requests, tokens, heads, 1, size, Band::make(true, window), Chip::kBlackwell};
  const auto rows = [&](void* data) { return Tensor<3>{data, {tokens, heads, size}, {heads * size, size, 1}}; };
  const auto cache = [&](void* data) {
    return Tensor<4>{data, {requests * columns, page, 1, size}, {page * size, size, size, 1}};
  };
  // With no bytes of its own, each width's list starts where `work` does.
  PlanMemory memory{tensors[7], 0, static_cast<float*>(tensors[8]), scratch_floats};
  run({.dtype = Dtype::kBf16,
       .geometry = geometry,
       .q = rows(tensors[0]),
       .out = rows(tensors[4]),
       .k_cache = cache(tensors[1]),
       .v_cache = cache(tensors[2]),
       .block_table = {tensors[3], {requests, columns}, {columns, 1}},
       .lse = static_cast<float*>(tensors[5]),
       .scale = 0.125f,
       .sinks = tensors[6],
       .sinks_dtype = Dtype::kFp32,
       .max_query_len = 1 << 20,
       .memory = memory},
      {sms});

  memory.work = work, memory.work_bytes = work_bytes;
  const Batch batch = Batch::make(geometry, {query_start, seq_lens}, memory, kWide, sms);
  PlannerState state;
  Planner(batch, state).run(OneThread{});
  ItemWriter(batch).run(OneThread{}, 1);
  return sizeof(WorkList) + batch.list->header.count * sizeof(Item);
}
