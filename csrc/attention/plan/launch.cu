// Runs the stages of planning on the GPU. The last two run once for each tile width.
#include "attention/plan/items.h"
#include "attention/plan/planner.h"
#include "attention/plan/prefixes.h"
#include "attention/plan/team.cuh"
#include "common/launch.h"

namespace fastbackend::attention {

constexpr int kPlanThreads = 1024;
constexpr int kItemThreads = 256;
// The stages make scattered accesses, of which an SM takes one in a cycle. So a large batch gets a whole cluster.
constexpr int kMostBlocks = 8;

struct PlanParams {
  Batch batches[2];
  int blocks;  // for each
};

__global__ void __launch_bounds__(kPlanThreads, 1) plan_prefixes_kernel(const __grid_constant__ Batch batch) {
  ptx::release_next_kernel();
  ptx::wait_for_previous_kernel();
  PrefixFinder(batch).run(GpuTeam<true>(blockIdx.x, gridDim.x));
}

// One cluster for each width, with the state in its first block.
__global__ void __launch_bounds__(kPlanThreads, 1) plan_entries_kernel(const __grid_constant__ PlanParams params) {
  __shared__ PlannerState state;
  ptx::release_next_kernel();
  ptx::cluster_meet();
  ptx::wait_for_previous_kernel();
  auto& first_state = *static_cast<PlannerState*>(__cluster_map_shared_rank(&state, 0));
  Planner(params.batches[ptx::cluster_index()], first_state).run(GpuTeam<true>(ptx::rank_in_cluster(), params.blocks));
}

// It does not let attention start early, which would guess its first loads from a list that is half written.
__global__ void __launch_bounds__(kItemThreads) plan_items_kernel(const __grid_constant__ PlanParams params) {
  ptx::wait_for_previous_kernel();
  const GpuTeam<false> team(blockIdx.x / 2, params.blocks);
  ItemWriter(params.batches[blockIdx.x % 2]).run(team, team.size());
}

int64_t work_bytes_needed(const Geometry& geometry, const PlanMemory& memory, int workers) {
  const auto bytes = [&](Width width) { return Batch::make(geometry, {}, memory, width, workers).list_bytes; };
  return 2 * greater(bytes(kNarrow), bytes(kWide)) + 32;
}

void plan(const Geometry& geometry, const Lengths& lengths, const PlanMemory& memory, Queue queue) {
  const int sms = sm_count(queue.device);
  PlanParams params = {
      {Batch::make(geometry, lengths, memory, kNarrow, sms), Batch::make(geometry, lengths, memory, kWide, sms)}};
  const Batch& narrow = params.batches[kNarrow];
  if (narrow.can_share()) {
    const int blocks = geometry.requests > 64 ? kMostBlocks : 1;
    launch<plan_prefixes_kernel>({blocks, kPlanThreads, 0, blocks}, narrow, queue);
  }
  params.blocks = geometry.requests > 256 ? kMostBlocks : 1;
  launch<plan_entries_kernel>({2 * params.blocks, kPlanThreads, 0, params.blocks}, params, queue);
  // Enough threads that one long prefill among many decodes is not left to a few.
  params.blocks = lesser<int64_t>(2 * sms, 2 + narrow.owners() + narrow.max_items() / kItemThreads);
  launch<plan_items_kernel>({2 * params.blocks, kItemThreads}, params, queue);
}

}  // namespace fastbackend::attention
