// The product of int8 activations and integer or FP4 codes.
//
// A block's sum is an exact integer. An output adds its blocks' scaled sums in rising order, whatever the tile, the
// batch and the threads, so its bits depend on its own token alone.
#pragma once

#include "activations.h"
#include "outputs.h"

namespace pdspec {
namespace {

// out[rows, kPanel] = one tile of activations * one panel
struct IntegerTile {
  const int8_t* x;
  const BlockScale* x_scales;
  int64_t blocks;
  const uint32_t* panel;
  int64_t stream_stride;
  int64_t first_group, blocks_per_group;
  float* out;
  int64_t ahead;        // how far ahead to prefetch, in words
  int64_t ahead_drift;  // added to that in each round
};

// Walks the blocks of a panel, and knows the group of each.
struct GroupWalk {
  int64_t group, blocks_per_group, left = blocks_per_group;

  PDSPEC_INLINE void next_block() {
    const bool ends = --left == 0;
    group += ends;
    left = ends ? blocks_per_group : left;
  }
};

// Each quad of levels is unpacked once, and serves all the rows.
template <Codes C, int Rows>
PDSPEC_INLINE void add_turn(Ints (&sums)[Rows][2], const int8_t* x, const uint32_t* words, const uint32_t* ahead) {
  constexpr int kQuads = inputs_per_word(C) / 4;
#pragma GCC unroll 4
  for (int i = 0; i < kTurn * kPanel; i += 16) __builtin_prefetch(ahead + i, 0, 3);
#pragma GCC unroll 4
  for (int quad = 0; quad < kTurn * kQuads; ++quad) {
    const uint32_t* row = words + quad / kQuads * kPanel;
    const Dot<C> low{levels_of<C>(load_as<Words>(row), quad % kQuads)};
    const Dot<C> high{levels_of<C>(load_as<Words>(row + kLanes), quad % kQuads)};
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const Ints values = load_as<int32_t>(x + r * kStep + 4 * quad) + Ints{};
      low.add(sums[r][0], values);
      high.add(sums[r][1], values);
    }
  }
}

template <Codes C, int Block, int Rows>
__attribute__((noinline)) void multiply_integer_tile(const IntegerTile& tile, const Quantization& quant) {
  constexpr int kTurnInputs = kTurn * inputs_per_word(C);
  constexpr int kTurns = Block / kTurnInputs;
  Vec totals[Rows][2];
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Rows; ++i) totals[i / 2][i % 2] = Vec{};

  GroupWalk walk{tile.first_group, tile.blocks_per_group};
  const uint32_t* words = tile.panel;
  const int64_t next_round = kTurn * kPanel - kStreams * tile.stream_stride;
  int64_t ahead = tile.ahead;
  for (uint64_t block = 0; block < uint64_t(tile.blocks); ++block, walk.next_block()) {
    const PanelRow scales = load_scales(quant, walk.group);
    const BlockScale* x_scales = tile.x_scales + block * Rows;
    Ints sums[Rows][2];
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Dot<C>::begin(x_scales[r].start);

#pragma GCC unroll 8
    for (int i = 0; i < kTurns; ++i) {
      const int input = i * kTurnInputs;
      const int8_t* x = tile.x + (block * Block + input / kStep * kStep) * Rows + input % kStep;
      add_turn<C>(sums, x, words, words + ahead);
      words += tile.stream_stride;
      if ((block * kTurns + i + 1) % kStreams == 0) {
        words += next_round;
        ahead += tile.ahead_drift;
      }
    }

#pragma GCC unroll 32
    for (int i = 0; i < 2 * Rows; ++i) {
      const BlockScale& own = x_scales[i / 2];
      const Vec sum = __builtin_convertvector(Dot<C>::end(sums[i / 2][i % 2], own.start), Vec);
      totals[i / 2][i % 2] = mul_add(sum, scales[i % 2] * own.scale, totals[i / 2][i % 2]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Rows; ++i) store(tile.out + i * kLanes, totals[i / 2][i % 2]);
}

// A zero point takes the same off each weight of its group, so it needs only the sum of each block's activations.
template <int Rows>
__attribute__((noinline)) void remove_zeros(const IntegerTile& tile, const Quantization& quant) {
  Vec totals[2 * Rows];
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Rows; ++i) totals[i] = load(tile.out + i * kLanes);
  GroupWalk walk{tile.first_group, tile.blocks_per_group};
  for (int64_t block = 0; block < tile.blocks; ++block, walk.next_block()) {
    const PanelRow scales = load_scales(quant, walk.group);
    const PanelRow zeros = load_row<int8_t>(quant.zeros, walk.group);
#pragma GCC unroll 32
    for (int i = 0; i < 2 * Rows; ++i)
      totals[i] = mul_add(-zeros[i % 2] * scales[i % 2], splat(tile.x_scales[block * Rows + i / 2].sum), totals[i]);
  }
#pragma GCC unroll 32
  for (int i = 0; i < 2 * Rows; ++i) store(tile.out + i * kLanes, totals[i]);
}

template <Codes C, int Block, int MostRows = kIntegerRows>
PDSPEC_INLINE void multiply_integer_rows(int64_t rows, const IntegerTile& tile, const Quantization& quant) {
  if (rows == MostRows) {
    multiply_integer_tile<C, Block, MostRows>(tile, quant);
    if (quant.zeros) remove_zeros<MostRows>(tile, quant);
  } else if constexpr (MostRows > 1) {
    multiply_integer_rows<C, Block, MostRows - 1>(rows, tile, quant);
  }
}

template <Codes C, int Block = Dot<C>::kMostInputs>
void multiply_integers(const Linear& op, const IntegerActivations& x, Range tiles, Range panels) {
  if constexpr (Block > kStep)
    if (x.block_size < Block) return multiply_integers<C, Block / 2>(op, x, tiles, panels);

  alignas(64) float sums[kIntegerRows * kPanel];
  const Quantization& quant = op.weight.quant;
  const PanelLayout layout(op.weight, kLanes, false);
  IntegerTile tile{};
  tile.blocks = x.blocks;
  tile.stream_stride = layout.stream_stride;
  tile.blocks_per_group = quant.group_size / Block;
  tile.out = sums;
  // A lone tile streams its panel. Several tiles reuse it from cache, and each fetches a share of the next one.
  const int64_t height = x.tokens(tiles.begin).size();
  const int64_t first_ahead = tiles.size() == 1 ? prefetch_bytes(height) / 4 : layout.panel_stride;
  const int64_t share_of_turn = ceil_div(kTurn * kPanel, tiles.size());
  const int64_t share_of_panel = share_of_turn * (layout.panel_stride / (kTurn * kPanel));
  tile.ahead_drift = share_of_turn - kTurn * kPanel;
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    tile.panel = static_cast<const uint32_t*>(op.weight.data) + panel * layout.panel_stride;
    tile.first_group = panel * layout.groups;
    tile.ahead = first_ahead;
    for (int64_t number = tiles.begin; number < tiles.end; ++number) {
      const Range tokens = x.tokens(number);
      tile.x = x.codes + tokens.begin * x.blocks * Block;
      tile.x_scales = x.scales + tokens.begin * x.blocks;
      multiply_integer_rows<C, Block>(tokens.size(), tile, quant);
      write_panel(op, tokens, panel, sums);
      tile.ahead += share_of_panel;
    }
  }
}

inline void integer_linear(const Linear& op, const IntegerActivations& x, Range tiles, Range panels) {
  with_codes(op.weight.quant.codes,
             [&](auto codes) { multiply_integers<decltype(codes)::value>(op, x, tiles, panels); });
}

}  // namespace
}  // namespace pdspec
