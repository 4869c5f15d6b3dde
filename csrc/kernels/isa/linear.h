// The product with packed weights, with bias and the SiLU gate fused in.
#pragma once

#include "tile.h"

namespace pdspec {
namespace {

constexpr int64_t kRowsAtOnce = 96;
constexpr int64_t kPrefetchBytes = 768;

inline void write_panel(const Linear& op, Range rows, int64_t panel, const float* sums) {
  const Packed& weight = op.weight;
  const int64_t column = panel * (weight.gated ? kLanes : kPanel), left = weight.outputs - column;
  for (int64_t row = rows.begin; row < rows.end; ++row, sums += kPanel) {
    Vec low = load(sums), high = load(sums + kLanes);
    if (weight.bias) low += load(weight.bias + panel * kPanel), high += load(weight.bias + panel * kPanel + kLanes);
    float* out = op.out + row * weight.outputs + column;
    if (weight.gated) {
      store(out, low / (1.f + exp(-low)) * high, left);
    } else {
      store(out, low, left);
      store(out + kLanes, high, left - kLanes);
    }
  }
}

template <class T>
void linear_block(const Linear& op, Range rows, Range panels) {
  alignas(64) float sums[kRowsAtOnce * kPanel];
  const PanelLayout layout(op.weight, kLanes, kMultipliesPairs);
  const int64_t depth = layout.depth, count = rows.end - rows.begin;
  Tile<T> tile{op.x + rows.begin * depth, depth, nullptr, depth, sums, kPanel};
  tile.turn_stride = layout.stream_stride;
  tile.round_stride = tile.ahead_step = kTurn * kPanel;
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    tile.panel = static_cast<const T*>(op.weight.data) + panel * layout.panel_stride;
    // A lone tile streams its panel. Several tiles reuse it from cache, and fetch the next one as they go.
    tile.ahead = tile.panel + (count <= kTileRows ? int64_t(kPrefetchBytes / sizeof(T)) : layout.panel_stride);
    multiply(count, tile);
    write_panel(op, rows, panel, sums);
  }
}

inline void linear(const Linear& op, Range rows, Range panels) {
  for (int64_t row = rows.begin; row < rows.end; row += kRowsAtOnce) {
    const Range block{row, least(row + kRowsAtOnce, rows.end)};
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
