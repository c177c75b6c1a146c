// The roles that keep the tensor cores fed: the tickets for `schedule`, `load_cache` and `multiply`.
#pragma once

#include "attention/load.cuh"
#include "attention/sm100/shared.cuh"
#include "common/element.cuh"
#include "ptx/launch_control.cuh"

namespace fastbackend::attention::sm100 {

// A ticket is a block index. Only the GPU knows how many items there are, so the grid has a CTA for as many as there
// could be. Those past the end are cancelled like the others, which is quicker than letting them start.
template <class S>
struct CancelledTickets {
  int count;
  Shared<S> shared;
  uint32_t parity = 0;

  __device__ CancelledTickets(int count, Shared<S> shared) : count(count), shared(shared) {}

  __device__ int first() { return static_cast<int>(blockIdx.x) < count ? blockIdx.x : cancel(); }
  __device__ int take(const Params&) { return cancel(); }

  __device__ int cancel() {
    const uint32_t answer = ptx::shared_address(shared.control.answer);
    for (;;) {
      shared.answered().arrive_expecting(ptx::kAnswerBytes);
      ptx::try_cancel<false>(answer, shared.answered());
      shared.answered().wait(parity, "an answer");
      parity ^= 1;
      const int block = ptx::cancelled_block(answer);
      // The next answer comes through the async proxy.
      ptx::fence_async_proxy();
      if (block < count) return block < 0 ? count : block;
    }
  }
};

// K and V lie in the same pages, which the lanes look up 32 at a time.
template <class S>
__device__ void load_cache(const Params& params, Shared<S> shared) {
  Ring keys = shared.k_ring(), values = shared.v_ring();
  const int box_keys = 1 << params.box_shift;

  for_each_item(shared, [&](const Item& item, int steps) {
    const int request = item.request, kv_head = ptx::uniform(item.kv_head);
    const Range stored = item.stored(params.band);
    const auto policy = ptx::CachePolicy::for_data(ptx::uniform(item.read_once));
    int key = ptx::uniform(item.first_key), pages = 0;
    uint32_t box = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, keys.advance(), values.advance()) {
      if (box % 32 == 0) pages = page_of_box(params, request, stored, key + ptx::lane() * box_keys);
      if (step == steps - 1 && ptx::elect_one()) shared.wants_item().arrive();
      int same_key = key;
      uint32_t same_box = box;
      keys.wait_until_empty("an empty K stage");
      load_step<S>(params, true, shared.k(0), keys, pages, box_keys, same_box, same_key, kv_head, policy);
      values.wait_until_empty("an empty V stage");
      load_step<S>(params, false, shared.v(0), values, pages, box_keys, box, key, kv_head, policy);
    }
  });
}

// The halves take turns, so that each one's softmax falls under the other's MMAs: QK0 QK1, then PV0 QK0 PV1 QK1, ...
//
// Two hazards have no barrier. A half's QK overwrites the weights that its last PV reads, which is safe because an MMA
// reads its operand in TMEM before a later one writes there. And a commit covers all earlier MMAs, so once the scores
// are ready that PV is complete, and the output may be rescaled.
template <class S>
class Multiply {
 public:
  __device__ Multiply(Shared<S> shared, uint32_t tmem)
      : shared_(shared), tmem_(tmem), queries_(shared.q_ring()), keys_(shared.k_ring()), values_(shared.v_ring()) {}

  // The whole warp runs the loops, which keeps them in uniform registers. The same lane issues every MMA and commit.
  __device__ void run(const Params& params) {
    for_each_item(shared_, [&](const Item& item, int steps) {
      const int halves = halves_of(params, item);
      queries_.wait_until_full("Q");
#pragma unroll 1
      for (int step = -1; step < steps; ++step) {
#pragma unroll 1
        for (int half = 0; half < halves; ++half) {
          if (step >= 0) issue_output(half, step > 0);
          if (step >= 0 && half == halves - 1) release(values_);
          step + 1 < steps ? issue_scores(half) : commit(shared_.output_ready(half));
        }
        if (step + 1 < steps) release(keys_);
        if (step + 2 == steps) release(queries_);
      }
    });
    // The commits signal this CTA's barriers, so it must outlive them. This is the last.
    commit(shared_.drained());
    shared_.drained().wait(0, "the last MMAs");
  }

 private:
  static constexpr Dtype kDtype = kDtypeOf<typename S::Element>;

  __device__ static void commit(ptx::Barrier barrier) {
    if (ptx::elect_one()) ptx::commit(barrier);
  }

  __device__ static void release(Ring& ring) {
    commit(ring.empty());
    ring.advance();
  }

  __device__ void issue_scores(int half) {
    constexpr uint32_t kShape = S::qk(kDtype).descriptor();
    const ptx::SharedTile q = S::q_tile(shared_.q(), half);
    const ptx::SharedTile k = S::cache_tile(shared_.k(keys_.slot));
    ptx::wait_for_tmem(keys_.full(), keys_.lap, "K");
    if (ptx::elect_one()) {
#pragma unroll
      for (int i = 0; i < S::kChannels / ptx::kMmaDepth; ++i) {
        ptx::mma<1>(tmem_ + S::scores(half), q.columns(i), k.columns(i), kShape, i > 0);
      }
      ptx::commit(shared_.scores_ready(half));
    }
  }

  __device__ void issue_output(int half, bool accumulate) {
    const uint32_t parity = parities_ >> half & 1;
    parities_ ^= 1 << half;
    values_.wait_until_full("V");
    ptx::wait_for_tmem(shared_.early_ready(half), parity, "the first weights and the rescaled output");
    issue_keys<0, S::kEarlyKeys>(half, accumulate);
    ptx::wait_for_tmem(shared_.late_ready(half), parity, "the last weights");
    issue_keys<S::kEarlyKeys, S::kKeys>(half, true);
  }

  template <int kBegin, int kEnd>
  __device__ void issue_keys(int half, bool accumulate) {
    constexpr uint32_t kShape = S::pv(kDtype).descriptor();
    const ptx::SharedTile v = S::cache_tile(shared_.v(values_.slot));
    if (ptx::elect_one()) {
#pragma unroll
      for (int key = kBegin; key < kEnd; key += ptx::kMmaDepth) {
        ptx::mma_from_tmem(tmem_ + S::output(half), tmem_ + S::weights(half) + key / 2, v.rows(key / ptx::kMmaDepth),
                           kShape, accumulate || key > kBegin);
      }
    }
  }

  const Shared<S> shared_;
  const uint32_t tmem_;
  Ring queries_, keys_, values_;
  uint32_t parities_ = 0;  // a bit for each half
};

}  // namespace fastbackend::attention::sm100
