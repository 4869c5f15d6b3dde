// One token's arithmetic in a gated delta net. pdspec/kernels/reference/delta_net.py has the formulas.
//
// Prompts, trees and accepted paths all take their tokens through these functions, one at a time. So a state's bits
// depend only on the tokens that it has taken.
#pragma once

#include "rowwise.h"

namespace pdspec {
namespace {

constexpr float kL2Eps = 1e-6f;
constexpr int kColumnVectors = kLanes == 16 ? 8 : 4;  // twice as many registers hold a block's corrections and outputs

inline float softplus(float x) {
  if (x > 20.f) return x;
  const float small = exp(splat(x))[0];
  const float rounded = 1.f + small;
  if (rounded == 1.f) return small;
  return log(splat(rounded))[0] * (small / (rounded - 1.f));  // which undoes that rounding
}

inline void normalise(float* x, int64_t size, float factor) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec v = load(x + i, size - i);
    squares = mul_add(v, v, squares);
  }
  const float scale = factor / __builtin_sqrtf(sum_lanes(squares) + kL2Eps);
  for (int64_t i = 0; i < size; ++i) x[i] *= scale;
}

// Writes a token's query, key and values on one key head, then its group's betas and then their decays.
// `inputs` are those of the convolution, oldest first. `head` counts through all the layers of `weights`.
inline void prepare_token(const StateShape& shape, const DeltaWeights& weights, int64_t head,
                          const float* const* inputs, const float* ba, float* out) {
  const int64_t channels = shape.channels();
  const float* conv = weights.conv + head * shape.conv_size * channels;
  for (int64_t i = 0; i < channels; i += kLanes) {
    const int64_t left = channels - i;
    Vec sum{};
    for (int64_t age = 0; age < shape.conv_size; ++age)
      sum = mul_add(load(inputs[age] + i, left), load(conv + age * channels + i, left), sum);
    store(out + i, sum * logistic(sum), left);
  }
  normalise(out, shape.key_dim, 1.f / __builtin_sqrtf(float(shape.key_dim)));
  normalise(out + shape.key_dim, shape.key_dim, 1.f);
  for (int64_t member = 0; member < shape.group; ++member) {
    const int64_t value_head = head * shape.group + member;
    const float step = softplus(ba[shape.group + member] + weights.dt_bias[value_head]);
    out[channels + member] = logistic(splat(ba[member]))[0];
    out[channels + shape.group + member] = exp(splat(-weights.decay_rate[value_head] * step))[0];
  }
}

// A prepared token, as one value head sees it.
struct DeltaToken {
  const float *q, *k, *v;
  float beta, decay;

  DeltaToken(const StateShape& shape, const float* prepared, int64_t member)
      : q(prepared),
        k(prepared + shape.key_dim),
        v(prepared + 2 * shape.key_dim + member * shape.value_dim),
        beta(prepared[shape.channels() + member]),
        decay(prepared[shape.channels() + shape.group + member]) {}
};

// The rows of a matrix, which may lie in several pages.
struct MatrixRows {
  float* at[kLargestHead];
};

// No column of a matrix depends on another. Each vector here has `lanes` of them.
template <int Vectors>
PDSPEC_INLINE void update_columns(const DeltaToken token, int64_t rows, const MatrixRows& from, const MatrixRows& to,
                                  int64_t column, int64_t lanes, float* out) {
  Vec corrections[Vectors] = {};
  for (int64_t row = 0; row < rows; ++row) {
    const float* old = from.at[row] + column;
    const Vec k = splat(token.k[row]);
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) corrections[i] = mul_add(k, load(old + i * kLanes, lanes), corrections[i]);
  }
#pragma GCC unroll 8
  for (int i = 0; i < Vectors; ++i)
    corrections[i] = (load(token.v + column + i * kLanes, lanes) - corrections[i] * token.decay) * token.beta;

  Vec sums[Vectors] = {};
  for (int64_t row = 0; row < rows; ++row) {
    const float* old = from.at[row] + column;
    float* updated = to.at[row] + column;
    const Vec k = splat(token.k[row]);
    const Vec q = splat(token.q[row]);
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) {
      const Vec value = mul_add(k, corrections[i], load(old + i * kLanes, lanes) * token.decay);
      store(updated + i * kLanes, value, lanes);
      sums[i] = mul_add(q, value, sums[i]);
    }
  }
  if (!out) return;
#pragma GCC unroll 8
  for (int i = 0; i < Vectors; ++i) store(out + column + i * kLanes, sums[i], lanes);
}

// `to` may be `from`, and `out` may be null.
inline void update_matrix(const StateShape& shape, const DeltaToken& token, const MatrixRows& from,
                          const MatrixRows& to, float* out) {
  int64_t column = 0;
  for (; column + kColumnVectors * kLanes <= shape.value_dim; column += kColumnVectors * kLanes)
    update_columns<kColumnVectors>(token, shape.key_dim, from, to, column, kLanes, out);
  for (; column < shape.value_dim; column += kLanes)
    update_columns<1>(token, shape.key_dim, from, to, column, shape.value_dim - column, out);
}

// out = rms_norm(out) * silu(gate)
inline void gated_norm(const DeltaWeights& weights, const float* gate, int64_t size, float* out) {
  rms_norm(out, weights.norm, weights.eps, size, out);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec z = load(gate + i, size - i);
    store(out + i, load(out + i, size - i) * (z * logistic(z)), size - i);
  }
}

inline void sigmoid_gate(const SigmoidGate& op, int64_t token) {
  float* x = op.x + token * op.size;
  const float* gate = op.gate + token * op.size;
  for (int64_t i = 0; i < op.size; i += kLanes) {
    const int64_t left = op.size - i;
    store(x + i, load(x + i, left) * logistic(load(gate + i, left)), left);
  }
}

}  // namespace
}  // namespace pdspec
