// What the host hands to the kernels. A pair is a token and one of its k choices, and its place is where the sort puts
// it.
#pragma once

#include <vector>

#include "experts/experts.h"
#include "gemm/params.h"
#include "gemm/tiles/grouped.h"

namespace fastbackend::experts {

// Tiles of this width hold one pair each. They need no sort, but an expert is read once for each of its tokens.
constexpr int kUnsortedWidth = 8;

struct Choices {
  const int* ids;
  const int* expert_map;  // or null
  int pairs, id_count, experts;

#ifdef __CUDACC__
  // Or -1 if the pair is skipped.
  __device__ int expert_of(int pair) const {
    uint32_t id = __ldcg(ids + pair);
    if (expert_map) id = id < id_count ? __ldcg(expert_map + id) : UINT32_MAX;
    return id < experts ? static_cast<int>(id) : -1;
  }
#endif
};

// Rounds rows to e4m3, with a scale for each block of kScaleBlock. Both outputs are contiguous.
struct Rounding {
  const void* from;  // or null, for no work
  int64_t stride;
  int columns, row_blocks, blocks;
  Divisor by_row_blocks;
  bool fp16;
  void* values;
  float* scales;
};

// The start of every row of the first pairs' experts, to be fetched to L2 before their tiles are known.
struct Prefetch {
  const char* weights;
  int64_t row_stride;
  int expert_rows, rows, bytes;  // `rows` in all
};

struct SortParams {
  Choices choices;
  const float* weights;
  Divisor by_k;
  int sorters, rounders;  // the first CTAs, and the next. Any others prefetch
  int slice;              // of the pairs, that a sorter places
  int tile_tokens, entries;
  Divisor by_tile_tokens;
  gemm::Band* bands;
  int* places;         // of each pair, or -1
  int* tokens;         // at each place
  float* factors;      // or null: the routing weight at each place
  uint32_t* arrivals;  // a counter for each product
  Rounding rounding;
  Prefetch prefetch;
};

// Adds up each token's pairs.
struct Sum {
  void* out;  // or null, for no work
  int64_t stride;
  int tokens, k;
  int* places;
  const float* weights;  // or null for ones
};

// What TMA copies at once of tokens that need no gathering.
constexpr int kBoxTokens = 32;

struct GroupedParams {
  gemm::Params first;  // the first expert's product, but with a map of the whole stack
  gemm::GroupedTiles tiles;
  int scale_stride, extra_stride;  // between experts, as is the next
  int64_t bias_stride;
  int out_row_bytes;  // rows of the output are contiguous
  const uint4* x;
  uint32_t x_stride;  // in vectors of 16 bytes, as is the next
  int x_length;
  const int* tokens;     // the row of x for each place, or null if that is the place itself
  const float* factors;  // or null
  Choices choices;       // for unsorted tiles, as is the next
  Divisor by_row_pairs;  // that share a row of x
  float limit, up_offset;
  bool in_boxes;
  bool staggers;
  bool sorted_long_ago;  // before the previous kernel let this one start
  int release_lead;      // how many steps before its last load a CTA lets the next kernel start
  uint32_t* arrivals;
  Rounding rounding;
  Sum sum;
};

void sort(SortParams params, Queue queue);

// Each is defined in the file of its name in sm90/.
std::vector<Kernel> sixteen_bits(), e4m3_blocks(), lossless(), int4_symmetric(), int4_zeros(), fp4();

}  // namespace fastbackend::experts
