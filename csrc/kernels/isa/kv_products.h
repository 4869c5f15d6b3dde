// Attention's two products: queries by keys, and weights by values.
//
// Each result is one chain of multiply-adds, over a head's dimensions or over the slots, in rising order. That holds on
// every path here, so the path changes no bit. With few queries the time goes to reading KV, so each load is paired
// with a prefetch, and memory is busy while the arithmetic runs.
#pragma once

#include "../parts.h"
#include "tile.h"

namespace pdspec {
namespace {

constexpr int64_t kSlotsAhead = 48;

// The addresses of a run of keys, and then those of their values, so that prefetching runs on from one to the other.
template <class T>
class SlotAddresses {
 public:
  // The run is `needed`, widened to whole panels. Before the first slot it has the first, and past the last it has the
  // last: other slots may lie in the padding page, and a weight of zero would not hide a NaN there.
  SlotAddresses(const LayerKv& kv, const int32_t* pages, int64_t head, Range needed) {
    const int64_t early = needed.begin % kPanel;
    count_ = round_up(early + needed.size(), kPanel);
    const T** next = all_ + early;
    int64_t offset = needed.begin % kv.page_size;
    for (int64_t slot = needed.begin, page = slot / kv.page_size; slot < needed.end; ++page, offset = 0) {
      const T* first = key_at<T>(kv, pages[page], head, offset);
      const int64_t run = least(kv.page_size - offset, needed.end - slot);
      for (int64_t i = 0; i < run; ++i) *next++ = first + i * kv.head_dim;
      slot += run;
    }
    for (int64_t i = 0; i < early; ++i) all_[i] = all_[early];
    for (; next < all_ + count_; ++next) *next = next[-1];
    for (int64_t i = 0; i < count_; ++i) all_[count_ + i] = all_[i] + kv.value_offset();
    for (int64_t i = 0; i < kSlotsAhead; ++i) all_[2 * count_ + i] = all_[2 * count_ - 1];
  }

  const T* const* keys() const { return all_; }
  const T* const* values() const { return all_ + count_; }

 private:
  int64_t count_;
  const T* all_[2 * kSlotsPerPart + kSlotsAhead];
};

template <class T>
PDSPEC_INLINE void prefetch(const T* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + i, 0, 2);
}

// panel[d][i] = keys[i][d]
template <class T>
PDSPEC_INLINE void stage_keys(const T* const* keys, int64_t dim, float* panel) {
  int64_t d = 0;
  // bf16 is transposed in pairs, which halves the shuffles.
  if constexpr (kBf16<T>)
    for (; d + kPanel <= dim; d += kPanel)
      for (int half = 0; half < kPanel; half += kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load_as<Vec>(keys[half + i] + d);
          __builtin_prefetch(keys[half + i + kSlotsAhead] + d, 0, 2);
        }
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          store(panel + (d + 2 * i) * kPanel + half, Vec(Words(square[i]) << 16));
          store(panel + (d + 2 * i + 1) * kPanel + half, Vec(Words(square[i]) & 0xffff0000u));
        }
      }
  for (; d < dim; d += kLanes)
    for (int half = 0; half < kPanel; half += kLanes) {
      Vec square[kLanes];
      if (dim - d >= kLanes) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load(keys[half + i] + d);
          __builtin_prefetch(keys[half + i + kSlotsAhead] + d, 0, 2);
        }
      } else {
        for (int i = 0; i < kLanes; ++i) square[i] = load(keys[half + i] + d, dim - d);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(panel + (d + i) * kPanel + half, square[i]);
    }
}

// The scores of a few queries on one vector of bf16 keys, straight from the registers that transposed them.
template <int Queries>
PDSPEC_INLINE void score_vector(const float* q, int64_t dim, const Bf16* const* keys, float* scores) {
  Vec sums[Queries] = {};
  for (int64_t d = 0; d < dim; d += kPanel) {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      square[i] = load_as<Vec>(keys[i] + d);
      __builtin_prefetch(keys[i + kSlotsAhead] + d, 0, 2);
    }
    transpose(square);
#pragma GCC unroll 32
    for (int i = 0; i < kPanel; ++i) {
      const Words pairs = Words(square[i / 2]);
      const Vec key = Vec(i % 2 ? pairs & 0xffff0000u : pairs << 16);
#pragma GCC unroll 8
      for (int query = 0; query < Queries; ++query)
        sums[query] = mul_add(splat(q[query * dim + d + i]), key, sums[query]);
    }
  }
#pragma GCC unroll 8
  for (int query = 0; query < Queries; ++query) store(scores + query * kSlotsPerPart, sums[query]);
}

constexpr int kFewQueries = 4;

template <int MostQueries = kFewQueries>
void score_few(const float* q, int64_t queries, int64_t dim, const Bf16* const* keys, int64_t slots, float* scores) {
  if constexpr (MostQueries > 1)
    if (queries < MostQueries) return score_few<MostQueries - 1>(q, queries, dim, keys, slots, scores);
  for (int64_t slot = 0; slot < slots; slot += kLanes) score_vector<MostQueries>(q, dim, keys + slot, scores + slot);
}

// scores[queries, kSlotsPerPart] = q[queries, dim rounded up to a panel] * keys. `panel` is scratch.
template <class T>
void score_keys(const float* q, int64_t queries, int64_t dim, const T* const* keys, int64_t slots, float* scores,
                float* panel) {
  for (int64_t slot = 0; slot < kSlotsAhead; ++slot) prefetch(keys[slot], dim);
  if constexpr (kBf16<T>)
    if (queries <= kFewQueries && dim % kPanel == 0) return score_few(q, queries, dim, keys, slots, scores);
  for (int64_t slot = 0; slot < slots; slot += kPanel) {
    stage_keys(keys + slot, dim, panel);
    multiply(queries, Tile<float>{q, round_up(dim, kPanel), panel, dim, scores + slot, kSlotsPerPart});
  }
}

// A tile of the values' product has this many panels of dimensions, and as many sums as a matrix product's.
constexpr int kValuePanels = kTileRows >= 8 ? 2 : 1;
constexpr int kValueRows = kTileRows / kValuePanels;

// out[rows, from d] = weights[rows, slots] * values[slots, from d]
template <class T>
struct ValueTile {
  const float* weights;
  const T* const* values;
  int64_t slots, d;
  int64_t prefetched;  // elements of each value. The first tile fetches them all
  float* out;
  int64_t out_stride;
};

// The values are widened as they are read from their pages.
template <int Rows, class T>
__attribute__((noinline)) void mix_tile(const ValueTile<T> tile) {
  Vec sums[kValuePanels][Rows][2];
#pragma GCC unroll 32
  for (int i = 0; i < kValuePanels * Rows * 2; ++i) sums[i / 2 / Rows][i / 2 % Rows][i % 2] = Vec{};
  for (int64_t slot = 0; slot < tile.slots; ++slot) {
    prefetch(tile.values[slot + kSlotsAhead], tile.prefetched);
#pragma GCC unroll 2
    for (int panel = 0; panel < kValuePanels; ++panel)
      add_input(sums[panel], tile.weights + slot, kSlotsPerPart, tile.values[slot] + tile.d + panel * kPanel);
  }
#pragma GCC unroll 16
  for (int i = 0; i < kValuePanels * Rows; ++i) {
    Vec low = sums[i / Rows][i % Rows][0];
    Vec high = sums[i / Rows][i % Rows][1];
    if constexpr (kInterleaved<T>) interleave(low, high);  // they were the even and the odd dimensions
    float* out = tile.out + i % Rows * tile.out_stride + tile.d + i / Rows * kPanel;
    store(out, low);
    store(out + kLanes, high);
  }
}

template <int MostRows = kValueRows, class T>
PDSPEC_INLINE void mix_rows(int64_t rows, const ValueTile<T>& tile) {
  if (rows == MostRows) return mix_tile<MostRows>(tile);
  if constexpr (MostRows > 1) mix_rows<MostRows - 1>(rows, tile);
}

// result.out = weights[queries, kSlotsPerPart] * values. `panel` is scratch.
template <class T>
void mix_values(const float* weights, int64_t queries, int64_t dim, const T* const* values, int64_t slots,
                const Partial& result, float* panel) {
  const int64_t tiled = dim - dim % (kValuePanels * kPanel);
  const int64_t height = ceil_div(queries, ceil_div(queries, kValueRows));
  for (int64_t d = 0; d < tiled; d += kValuePanels * kPanel)
    for (int64_t row = 0; row < queries; row += height) {
      const int64_t prefetched = d == 0 && row == 0 ? dim : 0;
      float* out = result.out + row * result.stride;
      const ValueTile<T> tile{weights + row * kSlotsPerPart, values, slots, d, prefetched, out, result.stride};
      mix_rows(least(height, queries - row), tile);
    }

  // The last dimensions of an odd head size are copied to a padded panel.
  for (int64_t d = tiled; d < dim; d += kPanel)
    for (int64_t slot = 0; slot < slots; slot += kPanel) {
      for (int i = 0; i < kPanel; ++i)
        for (int half = 0; half < kPanel; half += kLanes)
          store(panel + i * kPanel + half, load(values[slot + i] + d + half, dim - d - half));
      const int64_t depth = least(kPanel, slots - slot);
      multiply(queries,
               Tile<float>{weights + slot, kSlotsPerPart, panel, depth, result.out + d, result.stride, slot > 0});
    }
}

}  // namespace
}  // namespace pdspec
