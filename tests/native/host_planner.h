// The library's own stages of planning, on the host.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "attention/plan/items.h"
#include "attention/plan/planner.h"
#include "attention/plan/prefixes.h"

namespace fastbackend::attention {

// Takes each phase's indices in a random order, as threads might.
struct ShuffledTeam {
  std::mt19937* random;

  int size() const { return 1024; }

  template <class Body>
  void each(int count, Body body) const {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), *random);
    for (const int i : order) body(i);
  }

  void add(uint32_t& total, uint32_t value) const { total += value; }
  uint32_t take(uint32_t& total, uint32_t value) const { return std::exchange(total, total + value); }
  void raise(uint32_t& most, uint32_t value) const { most = std::max(most, value); }
  template <class T>
  void lower(T& least, T value) const {
    least = std::min(least, value);
  }
  uint64_t claim(uint64_t& word, uint64_t old, uint64_t value) const {
    return std::exchange(word, word == old ? value : word);
  }
};

inline void plan_on_host(const Batch& batch, const Batch& narrow, std::mt19937& random) {
  PlannerState state;
  const ShuffledTeam team{&random};
  if (batch.can_share()) PrefixFinder(narrow).run(team);
  Planner(batch, state).run(team);
  ItemWriter(batch).run(team, 100);
}

}  // namespace fastbackend::attention
