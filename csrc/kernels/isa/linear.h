// The product with packed weights, with bias and the gate fused in.
#pragma once

#include "tile.h"

namespace pdspec {
namespace {

constexpr int64_t kTokensAtOnce = 96;
constexpr int64_t kPrefetchBytes = 768;

// Both activations are x * sigmoid(u), since (1 + tanh(u / 2)) / 2 = sigmoid(u).
PDSPEC_INLINE Vec activate(Gate gate, Vec x) {
  constexpr float kGeluSlope = 1.59576912f;  // 2 * sqrt(2 / pi)
  const Vec u = gate == Gate::silu ? x : kGeluSlope * (x + 0.044715f * x * x * x);
  return x / (1.f + exp(-u));
}

inline void write_panel(const Linear& op, Range tokens, int64_t panel, const float* sums) {
  const Packed& weight = op.weight;
  const int64_t column = panel * (weight.gated() ? kLanes : kPanel);
  const int64_t left = weight.outputs - column;
  for (int64_t token = tokens.begin; token < tokens.end; ++token, sums += kPanel) {
    Vec low = load(sums);
    Vec high = load(sums + kLanes);
    if (weight.bias) {
      low += load(weight.bias + panel * kPanel);
      high += load(weight.bias + panel * kPanel + kLanes);
    }
    float* out = op.out + token * weight.outputs + column;
    if (weight.gated()) {
      store(out, activate(weight.gate, low) * high, left);
    } else {
      store(out, low, left);
      store(out + kLanes, high, left - kLanes);
    }
  }
}

template <class T>
void linear_block(const Linear& op, Range tokens, Range panels) {
  alignas(64) float sums[kTokensAtOnce * kPanel];
  const PanelLayout layout(op.weight, kLanes, kMultipliesPairs);
  const int64_t depth = layout.depth;
  const int64_t count = tokens.size();
  Tile<T> tile{op.x + tokens.begin * depth, depth, nullptr, depth, sums, kPanel};
  tile.turn_stride = layout.stream_stride;
  tile.round_stride = kTurn * kPanel;
  tile.ahead_step = kTurn * kPanel;
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    tile.panel = static_cast<const T*>(op.weight.data) + panel * layout.panel_stride;
    // A lone tile streams its panel. Several tiles reuse it from cache, and fetch the next one as they go.
    tile.ahead = tile.panel + (count <= kTileRows ? int64_t(kPrefetchBytes / sizeof(T)) : layout.panel_stride);
    multiply(count, tile);
    write_panel(op, tokens, panel, sums);
  }
}

inline void linear(const Linear& op, Range tokens, Range panels) {
  for (int64_t token = tokens.begin; token < tokens.end; token += kTokensAtOnce) {
    const Range block{token, least(token + kTokensAtOnce, tokens.end)};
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
