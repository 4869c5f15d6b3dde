// Paged attention with a tree mask, for some tokens of one request, one KV head and one part of the keys.
//
// A key's score does not depend on its slot, the softmax runs over visible keys in logical order, and a hidden slot
// adds an exact zero to the output. So a draft token in a tree gets the very bits that it would get as the next token
// of a plain sequence.
#pragma once

#include "kv_products.h"

namespace pdspec {
namespace {

// Turns one query's scores into unnormalised weights. Both are by slot, from slots.begin, which is a multiple of the
// lanes. In between, the scores stand at their keys' numbers, so that each has the same lane in any tree.
PDSPEC_INLINE void softmax(float* scores, Range slots, const TokenPart& token, float& best, float& sum) {
  const int64_t begin = token.keys.begin - slots.begin;
  const int64_t end = token.keys.end - slots.begin;
  const int64_t prefix = token.prefix - slots.begin;
  const int64_t first_masked = least(most(prefix, begin), end);
  const int64_t padded = round_up(end, kLanes);

  int64_t key = first_masked;
  for (uint64_t bits = token.mask; bits; bits &= bits - 1) scores[key++] = scores[prefix + __builtin_ctzll(bits)];
  for (int64_t i = 0; i < begin; ++i) scores[i] = -kInfinity;
  for (int64_t i = end; i < padded; ++i) scores[i] = -kInfinity;

  const float highest = max_of(scores, padded);
  Vec sums{};
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Vec weight = exp(load(scores + i) - highest);
    store(scores + i, weight);
    sums += weight;
  }
  best = highest;
  sum = sum_lanes(sums);

  int64_t slot = slots.size();
  for (const int64_t used = token.slots_end() - slots.begin; slot > used;) scores[--slot] = 0.f;
  while (--slot >= first_masked) {
    const bool visible = token.mask >> (slot - prefix) & 1;
    scores[slot] = visible ? scores[--key] : 0.f;
  }
}

// The slots that hold the tokens' keys in a part. Empty if there are no such keys.
PDSPEC_INLINE Range slots_of(const Attention& op, Range tokens, int64_t part) {
  Range slots{(part + 1) * kKeysPerPart, 0};
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const TokenPart own(op, token, part);
    if (own.empty()) continue;
    slots.begin = least(slots.begin, own.keys.begin);
    slots.end = most(slots.end, own.slots_end());
  }
  return slots;
}

// Calls body(query, place) for the tokens' queries on one KV head. The place is among all the heads of op.q and op.out.
template <class Body>
PDSPEC_INLINE void for_each_query(const Attention& op, Range tokens, int64_t head, Body body) {
  const int64_t group = op.q_heads / op.kv.heads;
  int64_t query = 0;
  for (int64_t token = tokens.begin; token < tokens.end; ++token)
    for (int64_t q_head = head * group; q_head < (head + 1) * group; ++q_head)
      body(query++, token * op.q_heads + q_head);
}

template <class T>
void attend_typed(const Attention& op, Range tokens, int64_t head, int64_t part, const Partial& result,
                  float* scratch) {
  const int64_t dim = op.kv.head_dim;
  const int64_t wide_dim = round_up(dim, kPanel);
  const int64_t group = op.q_heads / op.kv.heads;
  const int64_t queries = tokens.size() * group;
  float* panel = scratch;                  // [wide_dim, kPanel]
  float* q = panel + wide_dim * kPanel;    // [queries, wide_dim]
  float* scores = q + queries * wide_dim;  // [queries, kSlotsPerPart]

  for (int64_t i = 0; i < queries; ++i) result.sum[i] = 0.f;
  const Range needed = slots_of(op, tokens, part);
  if (needed.size() <= 0) return;
  const Range slots{needed.begin / kPanel * kPanel, needed.end};  // from the start of a panel
  const int32_t* pages = op.page_table + op.req_indices[tokens.begin] * op.table_stride;

  for_each_query(op, tokens, head, [&](int64_t i, int64_t place) {
    for (int64_t d = 0; d < dim; ++d) q[i * wide_dim + d] = op.q[place * dim + d] * op.scale;
  });
  const SlotAddresses<T> addresses(op.kv, pages, head, needed);
  score_keys(q, queries, dim, addresses.keys(), slots.size(), scores, panel);
  for (int64_t token = 0; token < tokens.size(); ++token) {
    const TokenPart own(op, tokens.begin + token, part);
    if (own.empty()) continue;
    for (int64_t i = token * group; i < (token + 1) * group; ++i)
      softmax(scores + i * kSlotsPerPart, slots, own, result.best[i], result.sum[i]);
  }
  mix_values(scores, queries, op.kv.value_dim(), addresses.values(), slots.size(), result, panel);
}

inline void attend(const Attention& op, Range tokens, int64_t head, int64_t part, const Partial& result,
                   float* scratch) {
  with_type(op.kv.dtype, [&](auto type) { attend_typed<decltype(type)>(op, tokens, head, part, result, scratch); });
}

// Adds the next part to the total of the earlier ones. A part where a query has no key must leave no trace in its
// bits, since only its neighbours in the batch decide whether that part is computed at all.
inline void merge(const Partial& total, const Partial& next, int64_t queries, int64_t head_dim) {
  for (int64_t i = 0; i < queries; ++i) {
    if (next.sum[i] == 0.f) continue;
    float* out = total.out + i * total.stride;
    const float* added = next.out + i * next.stride;
    if (total.sum[i] == 0.f) {
      __builtin_memcpy(out, added, head_dim * sizeof(float));
      total.best[i] = next.best[i];
      total.sum[i] = next.sum[i];
      continue;
    }
    const float best = total.best[i] > next.best[i] ? total.best[i] : next.best[i];
    const Vec total_scale = exp(splat(total.best[i] - best));
    const Vec next_scale = exp(splat(next.best[i] - best));
    for (int64_t d = 0; d < head_dim; d += kLanes)
      store(out + d, mul_add(load(added + d), next_scale, load(out + d) * total_scale));
    total.best[i] = best;
    total.sum[i] = total.sum[i] * total_scale[0] + next.sum[i] * next_scale[0];
  }
}

// Writes the tokens' output, from the total of all their parts.
inline void normalize(const Attention& op, Range tokens, int64_t head, const Partial& total) {
  const int64_t dim = op.kv.value_dim();
  for_each_query(op, tokens, head, [&](int64_t i, int64_t place) {
    float sum = total.sum[i];
    if (op.sinks) sum += exp(splat(op.sinks[place % op.q_heads] - total.best[i]))[0];
    const float share = op.out_scale / sum;
    for (int64_t d = 0; d < dim; ++d) op.out[place * dim + d] = total.out[i * total.stride + d] * share;
  });
}

}  // namespace
}  // namespace pdspec
