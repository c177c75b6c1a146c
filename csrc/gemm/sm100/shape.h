// The shapes that the Blackwell GEMM comes in, its memory, and the choice among them.
#pragma once

#include "gemm/config.h"
#include "ptx/descriptors.h"

namespace fastbackend::gemm::sm100 {

// A pair of CTAs multiplies twice this many weight rows by a tile's tokens. Each loads its rows and half of the tokens.
constexpr int kRows = 128;
constexpr int kTileTokens[] = {16, 32, 64, 128, 192, 256};

// Follows the buffers.
struct alignas(16) Control {
  char answer[16];
  uint64_t stage_barriers[2 * kMaxStages];
  uint64_t sum_barriers[2 * 2];
  uint64_t ticket_barriers[2];
  uint32_t tmem;
};

struct Layout {
  int tokens;

  FB_ANYWHERE constexpr TileShape tile() const { return {kRows, tokens}; }
  FB_ANYWHERE constexpr ptx::MmaShape mma(Dtype dtype) const { return {dtype, 2 * kRows, tokens}; }

  FB_ANYWHERE constexpr int token_bytes() const { return tokens / 2 * kSlabRowBytes; }
  FB_ANYWHERE constexpr int stage_bytes() const { return tile().weight_bytes() + token_bytes(); }
  FB_ANYWHERE constexpr int stages() const {
    return lesser<int>(kMaxStages, (227 * 1024 - sizeof(Control) - tile().staging_bytes()) / stage_bytes());
  }

  // Offsets in shared memory. The partial sums of `reduce_tile` replace the stages.
  FB_ANYWHERE constexpr int weights(int stage) const { return stage * stage_bytes(); }
  FB_ANYWHERE constexpr int activations(int stage) const { return weights(stage) + tile().weight_bytes(); }
  FB_ANYWHERE constexpr int staging() const { return weights(stages()); }
  FB_ANYWHERE constexpr int control() const { return staging() + tile().staging_bytes(); }
  FB_ANYWHERE constexpr int shared_bytes() const { return control() + sizeof(Control); }

  // A stage's operands, where shared memory starts at `shared`.
  FB_ANYWHERE constexpr ptx::SharedTile weight_tile(uint32_t shared, int stage) const {
    return {shared + weights(stage)};
  }
  FB_ANYWHERE constexpr ptx::SharedTile token_tile(uint32_t shared, int stage) const {
    return {shared + activations(stage), 0, tokens / 2 > 8 ? 8 * kSlabRowBytes : 0};
  }

  // Columns of TMEM. One tile's sums are stored while the next one's add up.
  FB_ANYWHERE constexpr int sums(int buffer) const { return buffer * tokens; }
};

// The narrowest tile that needs no more passes over the weights than the widest. K is split while SMs would be idle.
// This rule comes from arithmetic alone: it has not been timed.
inline Config choose_config(int m, int n, int k, int sms) {
  constexpr int kLeastSteps = 8;
  const int passes = ceil_div(m, 256);
  int tokens = 256;
  for (const int narrower : kTileTokens) {
    if (ceil_div(m, narrower) == passes) tokens = lesser(tokens, narrower);
  }
  const int64_t ctas = int64_t{2} * ceil_div(n, 2 * kRows) * passes;
  const int most = lesser(kMaxCluster / 2, ceil_div(k, kSlabColumns) / kLeastSteps);
  return {{kRows, tokens}, greater(1, lesser<int>(sms / ctas, most)), kSharesTokens, Layout{tokens}.stages()};
}

}  // namespace fastbackend::gemm::sm100
