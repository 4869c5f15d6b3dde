// Paged attention with a tree mask, for some tokens of one request, one KV head and one part of the keys.
//
// Keys and values are widened a block at a time into panels, which all the queries share. A key's score does not
// depend on its slot, the softmax runs over visible keys in logical order, and a hidden slot adds an exact zero to the
// output. So a draft token in a tree gets the very bits that it would get as the next token of a plain sequence.
#pragma once

#include "../parts.h"
#include "tile.h"

namespace pdspec {
namespace {

// Walks a request's slots in order, giving the address of each one's key or value.
template <class T>
class SlotWalk {
 public:
  SlotWalk(const LayerKv& kv, const int32_t* pages, int64_t head, bool values, Range slots)
      : kv_(kv),
        page_(pages + slots.begin / kv.page_size),
        head_(head),
        half_(values ? kv.page_size : 0),
        offset_(slots.begin % kv.page_size),
        early_(slots.begin % kPanel),
        left_(slots.end - slots.begin) {}

  // Blocks start at multiples of kPanel. Before the first slot it gives the first, and past the last it gives the last:
  // other slots may lie in the padding page, and a weight of zero would not hide a NaN there.
  // It prefetches what it returns, so call it a block ahead.
  void next_block(const T* (&block)[kPanel]) {
    for (const T*& address : block) {
      address = key_at<T>(kv_, *page_, head_, half_ + offset_);
      for (int64_t i = 0; i < kv_.head_dim; i += 64 / sizeof(T)) __builtin_prefetch(address + i);
      if (early_ > 0) {
        --early_;
      } else if (--left_ > 0 && ++offset_ == kv_.page_size) {
        offset_ = 0;
        ++page_;
      }
    }
  }

 private:
  const LayerKv& kv_;
  const int32_t* page_;
  int64_t head_, half_, offset_, early_, left_;
};

// Calls body(first slot, addresses) for each block of kPanel slots.
template <class T, class Body>
PDSPEC_INLINE void for_each_block(SlotWalk<T> walk, Range slots, Body body) {
  const T* blocks[2][kPanel];
  walk.next_block(blocks[0]);
  for (int64_t slot = slots.begin, turn = 0; slot < slots.end; slot += kPanel, turn ^= 1) {
    walk.next_block(blocks[turn ^ 1]);
    body(slot, blocks[turn]);
  }
}

// panel[d][i] = keys[i][d]
template <class T>
PDSPEC_INLINE void stage_keys(const T* const* keys, int64_t dim, float* panel) {
  for (int64_t d = 0; d < dim; d += kLanes)
    for (int half = 0; half < kPanel; half += kLanes) {
      Vec square[kLanes];
      if (dim - d >= kLanes) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = load(keys[half + i] + d);
      } else {
        for (int i = 0; i < kLanes; ++i) square[i] = load(keys[half + i] + d, dim - d);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(panel + (d + i) * kPanel + half, square[i]);
    }
}

// panel[i][j] = values[i][d + j]
template <class T>
PDSPEC_INLINE void stage_values(const T* const* values, int64_t d, int64_t dim, float* panel) {
  for (int i = 0; i < kPanel; ++i)
    for (int half = 0; half < kPanel; half += kLanes)
      store(panel + i * kPanel + half, load(values[i] + d + half, dim - d - half));
}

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

// Calls body(query, offset) for the tokens' queries on one KV head. The offset is into op.q and op.out.
template <class Body>
PDSPEC_INLINE void for_each_query(const Attention& op, Range tokens, int64_t head, Body body) {
  const int64_t group = op.q_heads / op.kv.heads;
  int64_t query = 0;
  for (int64_t token = tokens.begin; token < tokens.end; ++token)
    for (int64_t q_head = head * group; q_head < (head + 1) * group; ++q_head)
      body(query++, (token * op.q_heads + q_head) * op.kv.head_dim);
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

  for_each_query(op, tokens, head, [&](int64_t i, int64_t offset) {
    for (int64_t d = 0; d < dim; ++d) q[i * wide_dim + d] = op.q[offset + d] * op.scale;
  });
  for_each_block(SlotWalk<T>(op.kv, pages, head, false, needed), slots, [&](int64_t slot, const T* const* keys) {
    stage_keys(keys, dim, panel);
    multiply(queries, Tile<float>{q, wide_dim, panel, dim, scores + (slot - slots.begin), kSlotsPerPart});
  });
  for (int64_t token = 0; token < tokens.size(); ++token) {
    const TokenPart own(op, tokens.begin + token, part);
    if (own.empty()) continue;
    for (int64_t i = token * group; i < (token + 1) * group; ++i)
      softmax(scores + i * kSlotsPerPart, slots, own, result.best[i], result.sum[i]);
  }
  for_each_block(SlotWalk<T>(op.kv, pages, head, true, needed), slots, [&](int64_t slot, const T* const* values) {
    const float* weights = scores + (slot - slots.begin);
    const int64_t depth = least(kPanel, slots.end - slot);
    const bool accumulate = slot > slots.begin;
    for (int64_t d = 0; d < dim; d += kPanel) {
      stage_values(values, d, dim, panel);
      multiply(queries, Tile<float>{weights, kSlotsPerPart, panel, depth, result.out + d, result.stride, accumulate});
    }
  });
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
  for_each_query(op, tokens, head, [&](int64_t i, int64_t offset) {
    const float share = 1.f / total.sum[i];
    for (int64_t d = 0; d < op.kv.head_dim; ++d) op.out[offset + d] = total.out[i * total.stride + d] * share;
  });
}

}  // namespace
}  // namespace pdspec
