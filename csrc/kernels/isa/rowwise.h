// Operations on one row: residual and norm; head norm, RoPE and the KV write.
#pragma once

#include "simd.h"

namespace pdspec {
namespace {

constexpr int64_t kLargestHead = 512;

inline void rms_norm(const float* x, const float* weight, float eps, int64_t width, float* out) {
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec v = load(x + i, width - i);
    squares = mul_add(v, v, squares);
  }
  const float scale = 1.f / __builtin_sqrtf(sum_lanes(squares) / float(width) + eps);
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

inline void norm(const Norm& op, int64_t row) {
  const int64_t width = op.width;
  float* residual = op.residual + row * width;
  if (op.x)
    for (int64_t i = 0; i < width; ++i) residual[i] += op.x[row * width + i];
  rms_norm(residual, op.weight, op.eps, width, op.out + row * width);
}

template <class T>
void rotate_head(const Rope& op, const float* head, const float* weight, const float* angles, T* __restrict out) {
  const int64_t half = op.kv.head_dim / 2;
  float normed[kLargestHead];
  if (weight) rms_norm(head, weight, op.eps, 2 * half, normed), head = normed;
  const float *cos = angles, *sin = angles + half;
  for (int64_t i = 0; i < half; ++i) assign(out[i], head[i] * cos[i] - head[half + i] * sin[i]);
  for (int64_t i = 0; i < half; ++i) assign(out[half + i], head[half + i] * cos[i] + head[i] * sin[i]);
}

inline void rope(const Rope& op, int64_t row) {
  const LayerKv& kv = op.kv;
  const int64_t dim = kv.head_dim, slot = op.slots[row];
  const float* angles = op.table + op.positions[row] * dim;
  const float* q = op.qkv + row * (op.q_heads + 2 * kv.heads) * dim;
  const float *k = q + op.q_heads * dim, *v = k + kv.heads * dim;
  for (int64_t h = 0; h < op.q_heads; ++h)
    rotate_head(op, q + h * dim, op.q_norm, angles, op.q + (row * op.q_heads + h) * dim);
  with_type(kv.dtype, [&](auto type) {
    for (int64_t h = 0; h < kv.heads; ++h) {
      auto* key = key_at<decltype(type)>(kv, slot / kv.page_size, h, slot % kv.page_size);
      rotate_head(op, k + h * dim, op.k_norm, angles, key);
      auto* value = key + kv.page_size * dim;
      for (int64_t i = 0; i < dim; ++i) assign(value[i], v[h * dim + i]);
    }
  });
}

}  // namespace
}  // namespace pdspec
