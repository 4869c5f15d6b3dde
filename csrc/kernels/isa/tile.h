// The one inner loop of matrix products and attention.
//
// Each output is a single chain of multiply-adds over the inputs in rising order. No tile shape, batch or thread
// count changes that chain, and this is what makes results equal bit for bit.
#pragma once

#include "../panels.h"
#include "pairs.h"

namespace pdspec {
namespace {

// out[rows, kPanel] = (or +=) x[rows, depth] * panel[depth, kPanel]
template <class T>
struct Tile {
  const float* x;
  int64_t x_stride;
  const T* panel;
  int64_t depth;
  float* out;
  int64_t out_stride;
  bool accumulate = false;
  // From one turn of panel rows to the next, and from one round to the next. These values are a contiguous panel's.
  int64_t turn_stride = kTurn * kPanel;
  int64_t round_stride = kRound * kPanel;
  const T* ahead = panel;  // what to prefetch meanwhile, moving on by `ahead_step` each round
  int64_t ahead_step = 0;
};

template <class T>
PDSPEC_INLINE void load_panel_row(const T* from, Vec& low, Vec& high) {
  if constexpr (kInterleaved<T>) {
    const Words pairs = load_as<Words>(from);
    low = Vec(pairs << 16);
    high = Vec(pairs & 0xffff0000u);
  } else if constexpr (kPair<T>) {
    low = load_as<Vec>(from);
    high = load_as<Vec>(from + kLanes);
  } else {
    low = load(from);
    high = load(from + kLanes);
  }
}

template <int Rows, class T>
PDSPEC_INLINE void add_input(Vec (&sums)[Rows][2], const float* x, int64_t x_stride, const T* panel_row) {
  constexpr auto add_product = kPair<T> ? dot_add : mul_add;
  Vec low, high;
  load_panel_row(panel_row, low, high);
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
    const Vec value = splat(x[r * x_stride]);
    sums[r][0] = add_product(value, low, sums[r][0]);
    sums[r][1] = add_product(value, high, sums[r][1]);
  }
}

// Several `Panels` lie `panel_stride` apart, and the rows of each one's results follow those of the last.
template <int Rows, int Panels = 1, class T>
__attribute__((noinline)) void multiply_tile(const Tile<T> tile, int64_t panel_stride = 0) {
  Vec sums[Panels][Rows][2];
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Rows * Panels; ++i) {
    const float* out = tile.out + i / 2 * tile.out_stride + i % 2 * kLanes;
    sums[i / 2 / Rows][i / 2 % Rows][i % 2] = tile.accumulate ? load(out) : Vec{};
  }

  const float* x = tile.x;
  const auto add_next_input = [&](const T* panel_row) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int p = 0; p < Panels; ++p) add_input(sums[p], x, tile.x_stride, panel_row + p * panel_stride);
    ++x;
  };
  const T* panel = tile.panel;
  const T* ahead = tile.ahead;
  for (int64_t round = tile.depth / kRound; round > 0; --round, panel += tile.round_stride, ahead += tile.ahead_step) {
#pragma GCC unroll 1
    for (int64_t at = 0; at != kStreams * tile.turn_stride; at += tile.turn_stride) {
#pragma GCC unroll 4
      for (int p = 0; p < Panels; ++p)
#pragma GCC unroll 4
        for (int i = 0; i < kTurn * kPanel; i += 64 / sizeof(T))
          __builtin_prefetch(ahead + p * panel_stride + at + i, 0, 2);
#pragma GCC unroll 2
      for (int i = 0; i < kTurn; ++i) add_next_input(panel + at + i * kPanel);
    }
  }
#pragma GCC unroll 1
  for (int64_t i = 0; i < tile.depth % kRound; ++i)
    add_next_input(panel + i / kTurn * tile.turn_stride + i % kTurn * kPanel);

#pragma GCC unroll 32
  for (int i = 0; i < 2 * Rows * Panels; ++i)
    store(tile.out + i / 2 * tile.out_stride + i % 2 * kLanes, sums[i / 2 / Rows][i / 2 % Rows][i % 2]);
}

template <int MostRows = kTileRows, class T>
PDSPEC_INLINE void multiply_rows(int64_t rows, const Tile<T>& tile) {
  if (rows == MostRows) return multiply_tile<MostRows>(tile);
  if constexpr (MostRows > 1) multiply_rows<MostRows - 1>(rows, tile);
}

// Any number of rows against one panel, in tiles of even height. The tiles share out the prefetching.
template <class T>
void multiply(int64_t rows, Tile<T> tile) {
  const int tiles = int(ceil_div(rows, kTileRows));
  const int height = int(rows) / tiles;
  const int taller = int(rows) % tiles;  // how many tiles take one row more
  tile.ahead_step = (int(tile.ahead_step) + tiles - 1) / tiles;
  for (int i = 0; i < tiles; ++i) {
    const int64_t count = i < taller ? height + 1 : height;
    multiply_rows(count, tile);
    tile.x += count * tile.x_stride;
    tile.out += count * tile.out_stride;
    tile.ahead += tile.ahead_step * (tile.depth / kRound);
  }
}

}  // namespace
}  // namespace pdspec
