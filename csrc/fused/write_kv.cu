// Writes new keys and values into the paged cache, normalizing and rotating each head on the way if asked.
// An e4m3 cache gets the 16-bit value times the reciprocal of its scale, saturated.
#include "common/e4m3.cuh"
#include "common/launch.h"
#include "fused/normalize.cuh"
#include "ptx/grid.cuh"

namespace fastbackend::fused {

constexpr int kWriteThreads = 128;

// A head is its rotated channels and the rest. A thread moves two 16-byte vectors, half of one of those parts apart.
// A token's heads are those of q, then of k, then of v.
struct WriteParams {
  CacheWrite write;
  Rope rope;             // q has no heads if there is no rotation
  int threads_per_head;  // a power of two if heads are normalized
  int threads_per_token;
  int tokens_per_block, blocks_per_token;  // at least one of these is 1
  int tokens;
};

template <class Element>
__device__ inline Element* head_of(const Tensor<3>& tensor, int64_t token, int head) {
  return static_cast<Element*>(tensor.data) + token * tensor.stride[0] + head * tensor.stride[1];
}

struct Angles {
  Eight cos, sin;

  template <class Table>
  __device__ static Angles load(const Rope& rope, int token, int column) {
    const int half = rope.cos_sin.size[1] / 2;
    const auto cosines = [&](int row) {
      const int64_t position = static_cast<const int64_t*>(rope.positions.data)[row * rope.positions.stride[0] + token];
      return static_cast<const Table*>(rope.cos_sin.data) +
             clamp<int64_t>(position, 0, rope.cos_sin.size[0] - 1) * rope.cos_sin.stride[0] + column;
    };
    if (!rope.position_rows) return {Eight::load(cosines(0)), Eight::load(cosines(0) + half)};
    Angles angles;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Table* from = cosines(clamp<int>(rope.position_rows[column + i], 0, rope.positions.size[0] - 1)) + i;
      angles.cos.at[i] = from[0], angles.sin.at[i] = from[half];
    }
    return angles;
  }

  __device__ void rotate(Eight& low, Eight& high) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float first = low.at[i];
      low.at[i] = first * cos.at[i] - high.at[i] * sin.at[i];
      high.at[i] = high.at[i] * cos.at[i] + first * sin.at[i];
    }
  }
};

template <class Element, class Stored>
__global__ void __launch_bounds__(kWriteThreads) write_kv_kernel(const __grid_constant__ WriteParams params) {
  const auto& [write, rope, threads_per_head, threads_per_token, tokens_per_block, blocks_per_token, tokens] = params;
  const int in_block = lesser<int>(threadIdx.x / threads_per_token, tokens_per_block - 1);
  const int token = blockIdx.x / blocks_per_token * tokens_per_block + in_block;
  const int index = blockIdx.x % blocks_per_token * kWriteThreads + threadIdx.x - in_block * threads_per_token;
  const int q_heads = rope.q.size[1], kv_heads = write.k.size[1], size = write.k.size[2];
  const int any_head = index / threads_per_head;
  const bool is_q = any_head < q_heads, is_v = any_head >= q_heads + kv_heads;
  const int head = is_q ? any_head : any_head - q_heads - (is_v ? kv_heads : 0);
  const int rotated = is_v ? 0 : rope.cos_sin.size[1], offset = 8 * (index % threads_per_head);
  const bool rotates = offset < rotated / 2;
  const int column = rotates ? offset : offset + rotated / 2;
  const int half = rotates ? rotated / 2 : 8 * ceil_div(size - rotated, 16);
  const bool has_low = 2 * offset < size, has_high = has_low && column + half < size;
  const auto* weight = static_cast<const Element*>(is_q ? rope.q_weight : is_v ? nullptr : rope.k_weight);

  ptx::release_next_kernel();
  if (weight && has_low && token == 0) ptx::prefetch_to_l2(weight + 2 * offset);
  ptx::wait_for_previous_kernel();
  if (token >= tokens || index >= threads_per_token) return;

  Element* row = head_of<Element>(is_q ? rope.q : is_v ? write.v : write.k, token, head) + column;
  const int64_t slot = token < write.slot_count ? write.slots[token] : -1;
  const float* given_scale = is_v ? write.scales.v : write.scales.k;
  const float scale = std::is_same_v<Stored, E4m3> && given_scale ? *given_scale : 1.0f;
  const auto vector = [](const Element* from, bool exists) {
    return exists ? *reinterpret_cast<const uint4*>(from) : uint4{};
  };
  uint4 low_bits = vector(row, has_low), high_bits = vector(row + half, has_high);
  const uint4 low_weights = vector(weight + column, weight && has_low);
  const uint4 high_weights = vector(weight + column + half, weight && has_high);
  Angles angles;
  if (rotates)
    angles = rope.fp32_table ? Angles::load<float>(rope, token, column) : Angles::load<Element>(rope, token, column);

  Eight low = Eight::unpack<Element>(low_bits), high = Eight::unpack<Element>(high_bits);
  const bool normalized = weight || (is_v && rope.normalizes_v);
  if (rope.normalizes()) {
    float squares = low.sum_of_squares() + high.sum_of_squares();
    for (int distance = threads_per_head / 2; distance > 0; distance /= 2)
      squares += __shfl_xor_sync(ptx::kAllLanes, squares, distance);
    if (normalized) {
      const float factor = inverse_rms(squares, size, rope.norm), weight_offset = is_v ? 1.0f : rope.norm.weight_offset;
      normalize(low, factor, Eight::unpack<Element>(low_weights), weight_offset);
      normalize(high, factor, Eight::unpack<Element>(high_weights), weight_offset);
    }
  }
  if (rotates) angles.rotate(low, high);
  if (rotates || normalized) low_bits = low.packed<Element>(), high_bits = high.packed<Element>();

  if (!has_low) return;
  if (!is_q) {
    const Tensor<4>& cache = is_v ? write.v_cache : write.k_cache;
    if (slot < 0 || slot >= cache.size[0] * cache.size[1]) return;
    const int64_t page = slot / cache.size[1], place = slot % cache.size[1];
    Stored* to = static_cast<Stored*>(cache.data) + page * cache.stride[0] + place * cache.stride[1] +
                 head * cache.stride[2] + column;
    if constexpr (std::is_same_v<Stored, E4m3>) {
      const float factor = __frcp_rn(scale);
      *reinterpret_cast<uint2*>(to) = pack_e4m3(Eight::unpack<Element>(low_bits), factor);
      *reinterpret_cast<uint2*>(to + half) = pack_e4m3(Eight::unpack<Element>(high_bits), factor);
      return;
    } else {
      row = to;
    }
  }
  *reinterpret_cast<uint4*>(row) = low_bits;
  if (has_high) *reinterpret_cast<uint4*>(row + half) = high_bits;
}

void rope_write_kv(const CacheWrite& write, const Rope& rope, Queue queue) {
  const unsigned pairs = ceil_div<int>(write.k.size[2], 16);
  const int threads_per_head = rope.normalizes() ? std::bit_ceil(pairs) : pairs;
  const int threads_per_token = (rope.q.size[1] + 2 * write.k.size[1]) * threads_per_head;
  const int tokens_per_block = greater(1, kWriteThreads / threads_per_token);
  const int blocks_per_token = ceil_div(threads_per_token, kWriteThreads);
  const int tokens = rope.positions.data ? write.k.size[0] : write.slot_count;
  const Grid grid = {ceil_div(tokens, tokens_per_block) * blocks_per_token, kWriteThreads};
  const WriteParams params = {write, rope, threads_per_head, threads_per_token, tokens_per_block, blocks_per_token,
                              tokens};
  with_element(write.dtype, [&]<class Element>(Element) {
    write.scales.e4m3 ? launch<write_kv_kernel<Element, E4m3>>(grid, params, queue)
                      : launch<write_kv_kernel<Element, Element>>(grid, params, queue);
  });
}

void write_kv(const CacheWrite& write, Queue queue) { rope_write_kv(write, {}, queue); }

}  // namespace fastbackend::fused
