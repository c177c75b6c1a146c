// The first stage of planning: finds the keys that requests have in common, by comparing rows of the block table.
//
// The tree grows a level at a time. Requests that have come the same way meet in a hash table if they have the same
// page a little further on. The first of them leads, each of the others compares every page with the leader's, and
// their run ends where the first of them leaves it.
#pragma once

#include <climits>

#include "attention/plan/batch.h"

namespace fastbackend::attention {

class PrefixFinder {
 public:
  // Runs end on a multiple of every tile's step, so they need no mask.
  static constexpr int kGrain = 128;
  static constexpr int kShortestRun = 256;

  FB_ANYWHERE explicit PrefixFinder(const Batch& batch) : batch_(batch), arrays_(batch.arrays) {}

  template <class Team>
  FB_ANYWHERE void run(Team team) const {
    const int requests = batch_.geometry.requests;
    // Threads that compare one row side by side.
    const int lanes = clamp(team.size() / requests / 8 * 8, 8, 256);
    team.each(batch_.table_size(), [&](int i) {
      arrays_.table[i] = kEmpty;
      if (i < requests) arrays_.paths[i] = empty_path(i);
      if (i == 0) *arrays_.counts = {};
    });
    for (int level = 0;; ++level) {
      team.each(requests, [&](int request) { settle(team, request, level), enter_table(team, request, level); });
      if (!arrays_.counts->candidates[level]) return;
      team.each(requests * lanes, [&](int i) { compare(team, i / lanes, i % lanes, lanes); });
      team.each(requests, [&](int request) { join(team, request, level); });
    }
  }

 private:
  // A bucket holds a level, the leader of the run above and a page, and in its low bits the first request with those.
  static constexpr uint64_t kEmpty = ~uint64_t{0};
  static constexpr int kRequestBits = 15;
  static_assert(kMaxRequests < 1 << kRequestBits && kLevels <= 4);

  FB_ANYWHERE const int* pages_of(int request) const {
    const Tensor<2>& table = batch_.lengths.block_table;
    return static_cast<const int*>(table.data) + request * table.stride[0];
  }

  FB_ANYWHERE int leader_in(int bucket) const { return arrays_.table[bucket] % (1 << kRequestBits); }

  FB_ANYWHERE Path empty_path(int request) const {
    // A shared item places its rows one after another past the run, as if they were one request's.
    constexpr int kMostTokensInTile = 192;
    const int tokens = batch_.rows_of(request).size(), keys = batch_.keys_of(request);
    const bool is_short = tokens > 0 && tokens * batch_.packing.heads <= 64;
    const bool sees_all = keys + kMostTokensInTile <= batch_.geometry.band.before && keys <= batch_.lengths.mask.chunk;
    const int64_t listed = batch_.lengths.block_table.size[1] << batch_.lengths.page_shift;
    const int limit = is_short && sees_all ? clamp<int64_t>(keys - tokens, 0, listed) / kGrain * kGrain : 0;
    return {.tokens = tokens, .limit = limit, .bucket = -1};
  }

  // Takes the request down the run that it joined on the level above, unless it was alone there.
  template <class Team>
  FB_ANYWHERE void settle(Team team, int request, int level) const {
    Path& path = arrays_.paths[request];
    if (path.bucket < 0) return;
    path.bucket = -1;
    const RunName name = {level - 1, path.levels[level - 1].leader};
    Run& run = batch_.run(name);
    if (run.tokens == static_cast<uint32_t>(path.tokens)) return;
    path.depth = level, path.end = run.end;
    // No two runs have the same requests, so there are fewer runs than requests.
    if (request == name.leader) arrays_.found[run.index = team.take(arrays_.counts->runs, 1)] = name;
  }

  template <class Team>
  FB_ANYWHERE void enter_table(Team team, int request, int level) const {
    Path& path = arrays_.paths[request];
    if (level == kLevels || path.depth < level || path.end + kShortestRun > path.limit) return;
    batch_.run({level, request}) = {path.end, UINT_MAX};
    const uint32_t page = pages_of(request)[(path.end + kShortestRun - 1) >> batch_.lengths.page_shift];
    const uint64_t above = level << kRequestBits | (level ? path.levels[level - 1].leader : 0);
    const uint64_t key = above << 32 | page, mine = key << kRequestBits | request;
    int bucket = (key * 0x9e3779b97f4a7c15 >> 32) * batch_.table_size() >> 32;
    for (;; bucket = bucket + 1 == batch_.table_size() ? 0 : bucket + 1) {
      const uint64_t old = team.claim(arrays_.table[bucket], kEmpty, mine);
      if (old == kEmpty) break;
      if (old >> kRequestBits != key) continue;
      if (mine < old) team.lower(arrays_.table[bucket], mine);
      arrays_.counts->candidates[level] = 1;
      break;
    }
    path.bucket = bucket, path.agreed = path.limit;
  }

  // Equal keys can be cached under two ids, so rows that differ once may agree again. Every page is compared.
  template <class Team>
  FB_ANYWHERE void compare(Team team, int request, int lane, int lanes) const {
    constexpr int kInFlight = 8;
    Path& path = arrays_.paths[request];
    if (path.bucket < 0) return;
    const int leader = leader_in(path.bucket), shift = batch_.lengths.page_shift;
    const int last = (lesser(path.limit, arrays_.paths[leader].limit) - 1) >> shift;
    const int *mine = pages_of(request), *theirs = pages_of(leader);
    int differs = INT_MAX;
    for (int first = (path.end >> shift) + lane; first <= last && differs == INT_MAX; first += kInFlight * lanes) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int column = lesser(first + i * lanes, last);
        differs = lesser(differs, mine[column] == theirs[column] ? INT_MAX : column);
      }
    }
    if (differs != INT_MAX) team.lower(path.agreed, static_cast<uint32_t>(differs << shift) / kGrain * kGrain);
  }

  template <class Team>
  FB_ANYWHERE void join(Team team, int request, int level) const {
    Path& path = arrays_.paths[request];
    if (path.bucket < 0) return;
    if (static_cast<int>(path.agreed) < path.end + kShortestRun) {
      path.bucket = -1;
      return;
    }
    const int leader = leader_in(path.bucket);
    Run& run = batch_.run({level, leader});
    team.lower(run.end, path.agreed);
    path.levels[level] = {leader, static_cast<int>(team.take(run.tokens, path.tokens))};
  }

  const Batch& batch_;
  const Arrays& arrays_;
};

}  // namespace fastbackend::attention
