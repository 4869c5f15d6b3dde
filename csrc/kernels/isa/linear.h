// The product with packed weights, in floating point.
#pragma once

#include "levels.h"
#include "outputs.h"
#include "tile.h"

namespace pdspec {
namespace {

constexpr int64_t kTokensAtOnce = 96;

// FP8 codes are widened as they are read, and each group's sum is scaled.
inline void multiply_groups(const Packed& weight, int64_t first_group, int64_t count, Tile<F8> tile) {
  alignas(64) float group_sums[kTokensAtOnce * kPanel];
  const int64_t group_size = weight.quant.group_size;
  float* sums = tile.out;
  tile.out = group_sums;
  for (int64_t input = 0, group = first_group; input < weight.inputs; input += group_size, ++group) {
    tile.depth = least(group_size, weight.inputs - input);
    multiply(count, tile);
    const PanelRow scales = load_scales(weight.quant, group);
    for (int64_t i = 0; i < count * kPanel; i += kLanes)
      store(sums + i, mul_add(load(group_sums + i), scales[i / kLanes % 2], input ? load(sums + i) : Vec{}));
    tile.x += group_size;
    tile.panel += group_size / kRound * tile.round_stride;
    tile.ahead += group_size / kRound * tile.round_stride;
  }
}

template <class T>
PDSPEC_INLINE Tile<T> tile_of(const Linear& op, const PanelLayout& layout, Range tokens, float* sums) {
  Tile<T> tile{op.x + tokens.begin * layout.depth, layout.depth, nullptr, layout.depth, sums, kPanel};
  tile.turn_stride = layout.stream_stride;
  tile.round_stride = kTurn * kPanel;
  tile.ahead_step = kTurn * kPanel;
  return tile;
}

template <class T>
void linear_block(const Linear& op, Range tokens, Range panels) {
  alignas(64) float sums[kTokensAtOnce * kPanel];
  const PanelLayout layout(op.weight, kLanes, kMultipliesPairs);
  const int64_t count = tokens.size();
  Tile<T> tile = tile_of<T>(op, layout, tokens, sums);
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    tile.panel = static_cast<const T*>(op.weight.data) + panel * layout.panel_stride;
    // A lone tile streams its panel. Several tiles reuse it from cache, and fetch the next one as they go.
    tile.ahead = tile.panel + (count <= kTileRows ? prefetch_bytes(count) / layout.unit_bytes : layout.panel_stride);
    if constexpr (sizeof(T) == sizeof(F8))
      multiply_groups(op.weight, panel * layout.groups, count, tile);
    else
      multiply(count, tile);
    write_panel(op, tokens, panel, sums);
  }
}

template <int Rows, class T>
void twin_block(const Linear& op, Range panels, int64_t distance) {
  alignas(64) float sums[2 * Rows * kPanel];
  const PanelLayout layout(op.weight, kLanes, false);
  const Range tokens{0, Rows};
  Tile<T> tile = tile_of<T>(op, layout, tokens, sums);
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    tile.panel = static_cast<const T*>(op.weight.data) + panel * layout.panel_stride;
    tile.ahead = tile.panel + prefetch_bytes(1) / layout.unit_bytes;
    multiply_tile<Rows, 2>(tile, distance * layout.panel_stride);
    write_panel(op, tokens, panel, sums);
    write_panel(op, tokens, panel + distance, sums + Rows * kPanel);
  }
}

// Each multiply-add of a chain waits for the last. For a token or two, narrow vectors then take weights more slowly
// than memory gives them. So two panels run side by side.
constexpr int64_t kTwinTokens = kLanes < 16 ? 2 : 0;

inline void twin_linear(const Linear& op, int64_t num_tokens, Range panels, int64_t distance) {
  if constexpr (kTwinTokens > 0)
    with_type(op.weight.dtype, [&](auto type) {
      using T = decltype(type);
      (num_tokens == 1 ? twin_block<1, T> : twin_block<2, T>)(op, panels, distance);
    });
}

// Integer and FP4 codes, for activations that must not be rounded. The weights are worked out a step at a time.
template <Codes C>
void dequantized_block(const Linear& op, Range tokens, Range panels) {
  alignas(64) float sums[kTokensAtOnce * kPanel];
  alignas(64) float weights[kStep * kPanel];
  const PanelLayout layout(op.weight, kLanes, false);
  const int64_t inputs = op.weight.inputs;
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    for (int64_t input = 0; input < inputs; input += kStep) {
      dequantize_step<C>(op.weight, layout, panel, input, weights);
      const float* x = op.x + tokens.begin * inputs + input;
      multiply(tokens.size(), Tile<float>{x, inputs, weights, least(kStep, inputs - input), sums, kPanel, input > 0});
    }
    write_panel(op, tokens, panel, sums);
  }
}

inline void linear(const Linear& op, Range tokens, Range panels) {
  for (int64_t token = tokens.begin; token < tokens.end; token += kTokensAtOnce) {
    const Range block{token, least(token + kTokensAtOnce, tokens.end)};
    if (in_words(op.weight.quant.codes)) {
      with_codes(op.weight.quant.codes,
                 [&](auto codes) { dequantized_block<decltype(codes)::value>(op, block, panels); });
      continue;
    }
    with_type(op.weight.dtype, [&](auto type) {
      if constexpr (kMultipliesPairs && kBf16<decltype(type)>)
        linear_block<Bf16Pair>(op, block, panels);
      else
        linear_block<decltype(type)>(op, block, panels);
    });
  }
}

}  // namespace
}  // namespace pdspec
