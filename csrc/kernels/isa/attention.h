// Paged attention with a tree mask, for some rows of one request and one KV head.
//
// Keys and values are widened a block at a time into panels, which all the queries share. A key's score does not
// depend on its slot, the softmax runs over visible keys in logical order, and a hidden slot adds an exact zero to the
// output. So a guess in a tree gets the very bits that it would get as the next token of a plain sequence.
#pragma once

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
        left_(slots.end - slots.begin) {}

  // Past the end it repeats the last slot. It prefetches what it returns, so call it a block ahead.
  void next_block(const T* (&block)[kPanel]) {
    for (const T*& address : block) {
      address = key_at<T>(kv_, *page_, head_, half_ + offset_);
      for (int64_t i = 0; i < kv_.head_dim; i += 64 / sizeof(T)) __builtin_prefetch(address + i);
      if (--left_ > 0 && ++offset_ == kv_.page_size) offset_ = 0, ++page_;
    }
  }

 private:
  const LayerKv& kv_;
  const int32_t* page_;
  int64_t head_, half_, offset_, left_;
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

// Turns one query's scores, by slot, into unnormalised weights, by slot. Returns their sum.
inline float softmax(float* scores, Range slots, int64_t prefix, uint64_t mask, int64_t window) {
  int64_t visible = prefix;
  for (uint64_t bits = mask; bits; bits &= bits - 1) scores[visible++] = scores[prefix + __builtin_ctzll(bits)];
  const int64_t padded = round_up(visible, kLanes);
  for (int64_t i = visible; i < padded; ++i) scores[i] = -kInfinity;
  for (int64_t i = slots.begin; window && i < visible - window; ++i) scores[i] = -kInfinity;

  const float best = max_of(scores + slots.begin, padded - slots.begin);
  Vec sum{};
  for (int64_t i = slots.begin; i < padded; i += kLanes) {
    const Vec weight = exp(load(scores + i) - best);
    store(scores + i, weight);
    sum += weight;
  }

  for (int64_t slot = slots.end - 1; slot >= prefix; --slot)
    scores[slot] = slot - prefix < 64 && mask >> (slot - prefix) & 1 ? scores[--visible] : 0.f;
  return sum_lanes(sum);
}

template <class T>
void attend_typed(const Attention& op, Range rows, int64_t head, int64_t span, float* scratch) {
  const int64_t dim = op.kv.head_dim, wide_dim = round_up(dim, kPanel), wide_span = round_up(span, kPanel);
  const int64_t group = op.q_heads / op.kv.heads, queries = (rows.end - rows.begin) * group;
  float* panel = scratch;                    // [wide_dim, kPanel]
  float* q = panel + wide_dim * kPanel;      // [queries, wide_dim]
  float* out = q + queries * wide_dim;       // [queries, wide_dim]
  float* scores = out + queries * wide_dim;  // [queries, wide_span]
  float* sums = scores + queries * wide_span;
  const auto row_of = [&](int64_t i) { return rows.begin + i / group; };
  const auto offset_of = [&](int64_t i) { return (row_of(i) * op.q_heads + head * group + i % group) * dim; };

  const float scale = 1.f / __builtin_sqrtf(float(dim));
  int64_t oldest = op.window ? span : 0;
  for (int64_t i = 0; i < queries; ++i) {
    const float* query = op.q + offset_of(i);
    for (int64_t d = 0; d < dim; ++d) q[i * wide_dim + d] = query[d] * scale;
    oldest = least(oldest, most(0, op.prefixes[row_of(i)] - op.window));
  }
  const Range slots{oldest / kPanel * kPanel, span};
  const int32_t* pages = op.page_table + op.seats[rows.begin] * op.table_stride;

  for_each_block(SlotWalk<T>(op.kv, pages, head, false, slots), slots, [&](int64_t slot, const T* const* keys) {
    stage_keys(keys, dim, panel);
    multiply(queries, Tile<float>{q, wide_dim, panel, dim, scores + slot, wide_span});
  });
  for (int64_t i = 0; i < queries; ++i)
    sums[i] = softmax(scores + i * wide_span, slots, op.prefixes[row_of(i)], op.masks[row_of(i)], op.window);
  for_each_block(SlotWalk<T>(op.kv, pages, head, true, slots), slots, [&](int64_t slot, const T* const* values) {
    const int64_t depth = least(kPanel, span - slot);
    for (int64_t d = 0; d < dim; d += kPanel) {
      stage_values(values, d, dim, panel);
      multiply(queries, Tile<float>{scores + slot, wide_span, panel, depth, out + d, wide_dim, slot > slots.begin});
    }
  });

  for (int64_t i = 0; i < queries; ++i) {
    float* result = op.out + offset_of(i);
    const float share = 1.f / sums[i];
    for (int64_t d = 0; d < dim; ++d) result[d] = out[i * wide_dim + d] * share;
  }
}

inline void attend(const Attention& op, Range rows, int64_t head, int64_t span, float* scratch) {
  with_type(op.kv.dtype, [&](auto type) { attend_typed<decltype(type)>(op, rows, head, span, scratch); });
}

}  // namespace
}  // namespace pdspec
