// The roles that own the output: `Correction` rescales and finishes it, and `store` writes it out.
#pragma once

#include "attention/load.cuh"
#include "attention/merge.cuh"
#include "attention/sm100/shared.cuh"

namespace fastbackend::attention::sm100 {

// One warpgroup serves both halves, a thread for each row.
template <class S>
class Correction {
 public:
  __device__ Correction(const Params& params, Shared<S> shared, uint32_t tmem, int warp)
      : params_(params),
        shared_(shared),
        tmem_(tmem + ptx::tmem_lane(warp % 4 * 32)),
        values_(shared.v_ring()),
        staging_(shared.staging_ring()) {}

  __device__ void run() {
    for_each_item(shared_, [&](const Item& item, int steps) {
      const int halves = halves_of(params_, item);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, values_.advance()) {
#pragma unroll 1
        for (int half = 0; half < halves; ++half) {
          const float factor = take_note(half).x;
          if (half == 0) clean_values(item, item.first_key + step * S::kKeys);
          // An item's first PV overwrites the output. The arrival then says that the last item's has been read.
          if (step > 0) rescale(half, factor);
          if (ptx::elect_to_signal()) shared_.early_ready(half).arrive();
        }
      }
#pragma unroll 1
      for (int half = 0; half < halves; ++half) finish(item, half);
    });
  }

 private:
  using Element = typename S::Element;
  static constexpr int kChunk = 16;

  __device__ static int row() { return threadIdx.x % kHalfRows; }

  __device__ static uint32_t flip(uint32_t& parities, int half) {
    parities ^= 1 << half;
    return ~parities >> half & 1;
  }

  __device__ float2 take_note(int half) {
    const Ring notes = shared_.note_ring(half);
    ptx::wait_for_tmem(notes.full(), flip(note_parities_, half), "a note from the softmax");
    const float2 note = {shared_.control.notes[half][0][row()], shared_.control.notes[half][1][row()]};
    __syncwarp();
    notes.release();
    return note;
  }

  // Past the request's end and behind its window a stage holds stale bytes, and a zero weight does not cancel a NaN.
  // Other steps need not wait for V: this step's scores are ready, so the stage's last use is over and the phase is
  // clear.
  __device__ void clean_values(const Item& item, int key) {
    const Range stored = item.stored(params_.band);
    const int begin = stored.begin - key, end = stored.end - key;
    if (begin <= 0 && end >= S::kKeys) return;
    values_.wait_until_full("V");
    const int kept = clamp(begin, 0, S::kKeys);
    zero_values<S>(shared_, values_.slot, {0, kept});
    zero_values<S>(shared_, values_.slot, {clamp(end, kept, S::kKeys), S::kKeys});
  }

  __device__ void load_chunk(float (&values)[kChunk], int half, int channel) const {
    ptx::load_row(values, tmem_ + S::output(half) + channel);
    ptx::wait_for_loads(values);
  }

  __device__ void rescale(int half, float factor) const {
    if (!__any_sync(ptx::kAllLanes, factor != 1.0f)) return;
#pragma unroll
    for (int channel = 0; channel < S::kChannels; channel += kChunk) {
      float values[kChunk];
      uint32_t scaled[kChunk];
      load_chunk(values, half, channel);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) scaled[i] = __float_as_uint(values[i] * factor);
      ptx::store_row(tmem_ + S::output(half) + channel, scaled);
    }
    ptx::wait_for_stores();
  }

  __device__ void finish(const Item& item, int half) {
    const float2 note = take_note(half);
    const SoftmaxRow total{note.x, note.y};
    ptx::wait_for_tmem(shared_.output_ready(half), flip(output_parities_, half), "the last PV");
    item.kind == Kind::kWhole ? stage_rows(item, half, total) : merge_piece(item, half, total);
  }

  __device__ void stage_rows(const Item& item, int half, SoftmaxRow total) {
    const float scale = OutputRow::of(params_, item, half * kHalfRows + row()).conclude(params_, total, true);
    staging_.wait_until_empty("an empty output buffer");
    __syncwarp();
#pragma unroll 2
    for (int channel = 0; channel < S::kChannels; channel += kChunk) {
      float values[kChunk];
      load_chunk(values, half, channel);
#pragma unroll
      for (int first = 0; first < kChunk; first += 8) {
        Eight eight;
#pragma unroll
        for (int i = 0; i < 8; ++i) eight.at[i] = values[first + i] * scale;
        shared_.staged(row(), (channel + first) / 8) = eight.packed<Element>();
      }
    }
    if (ptx::elect_to_signal()) staging_.full().arrive();
    staging_.advance();
  }

  __device__ void merge_piece(const Item& item, int half, SoftmaxRow total) const {
    const Range rows = {half * kHalfRows, lesser((half + 1) * kHalfRows, used_rows(params_, item))};
    const TileRow place(params_, item, rows.begin + row());
    const int index = place.first_partial(params_, item) + item.piece * params_.heads;
    const float scale = total.normalizer();
    if (place.exists) params_.partial_lse[index] = total.log2_sum();
#pragma unroll 2
    for (int channel = 0; channel < S::kChannels; channel += kChunk) {
      float values[kChunk];
      __syncwarp();
      load_chunk(values, half, channel);
#pragma unroll
      for (int i = 0; i < kChunk; i += 4) {
        if (!place.exists || channel + i >= params_.head_size) continue;
        *reinterpret_cast<float4*>(params_.partial_rows + index * params_.head_size + channel + i) =
            scale * float4{values[i], values[i + 1], values[i + 2], values[i + 3]};
      }
    }
    merge_if_last<S, 2, 4>(params_, item, rows, half, kCorrectionBarrier);
  }

  const Params& params_;
  const Shared<S> shared_;
  const uint32_t tmem_;  // at this warp's lanes
  Ring values_, staging_;
  uint32_t note_parities_ = 0, output_parities_ = 0;  // a bit for each half
};

// A request may end anywhere in a tile, which a TMA box would overrun. So the lanes store whole rows side by side.
template <class S>
__device__ void store(const Params& params, Shared<S> shared) {
  constexpr int kLanesInRow = S::kChannels / 8;
  const int vector = ptx::lane() % kLanesInRow;
  Ring staging = shared.staging_ring();

  for_each_item(shared, [&](const Item& item, int) {
    const int rows = item.kind == Kind::kWhole ? used_rows(params, item) : 0;
#pragma unroll 1
    for (int first = 0; first < rows; first += kHalfRows, staging.advance()) {
      staging.wait_until_full("a full output buffer");
#pragma unroll 2
      for (int row = ptx::lane() / kLanesInRow; row < lesser(kHalfRows, rows - first); row += 32 / kLanesInRow) {
        const auto place = OutputRow::of(params, item, first + row);
        if (!place.exists || 8 * vector >= params.head_size) continue;
        __stcs(reinterpret_cast<uint4*>(place.address<typename S::Element>(params)) + vector,
               shared.staged(row, vector));
      }
      __syncwarp();
      staging.release();
    }
  });
}

}  // namespace fastbackend::attention::sm100
