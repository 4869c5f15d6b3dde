// One token's experts and their weights. pdspec/kernels/reference/experts.py has the same steps.
#pragma once

#include "simd.h"

namespace pdspec {
namespace {

inline float sigmoid(float x) { return logistic(splat(x))[0]; }

inline void add_scaled(const float* x, float weight, int64_t size, float* out) {
  for (int64_t i = 0; i < size; i += kLanes)
    store(out + i, mul_add(load(x + i, size - i), splat(weight), load(out + i, size - i)), size - i);
}

// Closes the `count` best entries that are open, and marks them. Ties go to the lower one. NaN cannot leave it short.
inline void choose(const float* merits, int64_t size, int64_t count, bool* is_open, bool* is_chosen) {
  for (; count > 0; --count) {
    int64_t best = 0;
    while (!is_open[best]) ++best;
    for (int64_t i = best + 1; i < size; ++i) best = is_open[i] && merits[i] > merits[best] ? i : best;
    is_open[best] = false;
    is_chosen[best] = true;
  }
}

inline void close_worse_groups(const Route& op, const float* merits, bool* is_open) {
  const int64_t group_size = op.experts / op.groups;
  float group_merits[kMaxExperts];
  bool is_group_open[kMaxExperts], is_kept[kMaxExperts];
  for (int64_t group = 0; group < op.groups; ++group) {
    float best = -kInfinity;
    float second = -kInfinity;
    for (int64_t i = group * group_size; i < (group + 1) * group_size; ++i) {
      second = merits[i] > best ? best : merits[i] > second ? merits[i] : second;
      best = merits[i] > best ? merits[i] : best;
    }
    group_merits[group] = op.sigmoid ? best + second : best;
    is_group_open[group] = true;
    is_kept[group] = false;
  }
  choose(group_merits, op.groups, op.top_groups, is_group_open, is_kept);
  for (int64_t i = 0; i < op.experts; ++i) is_open[i] = is_kept[i / group_size];
}

inline void route(const Route& op, int64_t token) {
  const int64_t experts = op.experts;
  const float* logits = op.logits + token * experts;
  float scores[kMaxExperts], merits[kMaxExperts];
  float highest = -kInfinity;
  for (int64_t i = 0; i < experts; ++i) highest = logits[i] > highest ? logits[i] : highest;
  for (int64_t i = 0; i < experts; i += kLanes) {
    const Vec own = load(logits + i, experts - i);
    store(scores + i, op.sigmoid ? logistic(own) : exp(own - highest));
  }
  float total = 0;
  bool is_open[kMaxExperts], is_chosen[kMaxExperts];
  for (int64_t i = 0; i < experts; ++i) {
    total += scores[i];
    merits[i] = !op.sigmoid ? logits[i] : op.correction ? scores[i] + op.correction[i] : scores[i];
    is_open[i] = true;
    is_chosen[i] = false;
  }
  if (op.top_groups < op.groups) close_worse_groups(op, merits, is_open);
  choose(merits, experts, op.top_k, is_open, is_chosen);

  int32_t* chosen = op.chosen + token * op.top_k;
  float chosen_total = 0;
  for (int32_t i = 0, found = 0; i < experts; ++i) {
    if (!is_chosen[i]) continue;
    chosen[found++] = i;
    chosen_total += scores[i];
  }
  const float divisor = op.normalize ? chosen_total + 1e-20f : op.sigmoid ? 1.f : total;
  for (int64_t i = 0; i < op.top_k; ++i) op.weights[token * op.top_k + i] = scores[chosen[i]] / divisor * op.scale;
}

}  // namespace
}  // namespace pdspec
