// The end of a matrix product: the outputs' scales, the bias and the gate.
#pragma once

#include "simd.h"

namespace pdspec {
namespace {

// Both activations are x * sigmoid(u), since (1 + tanh(u / 2)) / 2 = sigmoid(u).
PDSPEC_INLINE Vec activate(Gate gate, Vec x) {
  constexpr float kGeluSlope = 1.59576912f;  // 2 * sqrt(2 / pi)
  const Vec u = gate == Gate::silu ? x : kGeluSlope * (x + 0.044715f * x * x * x);
  return x / (1.f + exp(-u));
}

// The comparisons let a NaN through.
PDSPEC_INLINE Vec clamped_swiglu(Vec gate, Vec up) {
  const Vec limit = splat(7.f);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up;
  up = up < -limit ? -limit : up;
  return gate / (1.f + exp(-1.702f * gate)) * (up + 1.f);
}

inline void write_panel(const Linear& op, Range tokens, int64_t panel, const float* sums) {
  const Packed& weight = op.weight;
  const int64_t column = panel * (weight.gated() ? kLanes : kPanel);
  const int64_t left = weight.outputs - column;
  for (int64_t token = tokens.begin; token < tokens.end; ++token, sums += kPanel) {
    Vec low = load(sums);
    Vec high = load(sums + kLanes);
    if (const float* row_scales = weight.quant.row_scales) {
      low *= load(row_scales + panel * kPanel);
      high *= load(row_scales + panel * kPanel + kLanes);
    }
    if (weight.bias) {
      low += load(weight.bias + panel * kPanel);
      high += load(weight.bias + panel * kPanel + kLanes);
    }
    float* out = op.out + token * op.out_stride + column;
    if (weight.gate == Gate::clamped_swiglu) {
      store(out, clamped_swiglu(low, high), left);
    } else if (weight.gated()) {
      store(out, activate(weight.gate, low) * high, left);
    } else {
      store(out, low, left);
      store(out + kLanes, high, left - kLanes);
    }
  }
}

}  // namespace
}  // namespace pdspec
