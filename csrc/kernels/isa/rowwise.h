// Operations on one token: residual and norm; head norm, RoPE and the KV write.
#pragma once

#include "simd.h"

namespace pdspec {
namespace {

constexpr int64_t kLargestHead = 512;

inline void rms_norm(const float* x, const float* weight, float eps, int64_t size, float* out) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec v = load(x + i, size - i);
    squares = mul_add(v, v, squares);
  }
  const float scale = 1.f / __builtin_sqrtf(sum_lanes(squares) / float(size) + eps);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * scale * weight[i];
}

inline void norm(const Norm& op, int64_t token) {
  const int64_t size = op.size;
  float* residual = op.residual + token * size;
  if (op.x)
    for (int64_t i = 0; i < size; ++i) residual[i] += op.x[token * size + i];
  rms_norm(residual, op.weight, op.eps, size, op.out + token * size);
}

inline void rotate_head(const Rope& op, const float* head, const float* weight, const float* angles,
                        float* __restrict out) {
  const int64_t half = op.kv.head_dim / 2;
  float normed[kLargestHead];
  if (weight) {
    rms_norm(head, weight, op.eps, 2 * half, normed);
    head = normed;
  }
  const float* cos = angles;
  const float* sin = angles + half;
  for (int64_t i = 0; i < half; ++i) out[i] = head[i] * cos[i] - head[half + i] * sin[i];
  for (int64_t i = 0; i < half; ++i) out[half + i] = head[half + i] * cos[i] + head[i] * sin[i];
}

template <class T>
void store_head(const float* head, int64_t dim, float scale, T* __restrict out) {
  const float inverse = 1.f / scale;
  for (int64_t i = 0; i < dim; ++i) assign(out[i], head[i] * inverse);
}

inline void rope(const Rope& op, int64_t token) {
  const LayerKv& kv = op.kv;
  const int64_t dim = kv.head_dim;
  const int64_t slot = op.slots[token];
  const float* angles = op.table + op.positions[token] * dim;
  const float* q = op.qkv + token * (op.q_heads + 2 * kv.heads) * dim;
  const float* k = q + op.q_heads * dim;
  const float* v = k + kv.heads * dim;
  for (int64_t h = 0; h < op.q_heads; ++h)
    rotate_head(op, q + h * dim, op.q_norm, angles, op.q + (token * op.q_heads + h) * dim);
  with_type(kv.dtype, [&](auto type) {
    for (int64_t h = 0; h < kv.heads; ++h) {
      auto* key = key_at<decltype(type)>(kv, slot / kv.page_size, h, slot % kv.page_size);
      float rotated[kLargestHead];
      rotate_head(op, k + h * dim, op.k_norm, angles, rotated);
      store_head(rotated, dim, op.key_scale, key);
      store_head(v + h * dim, dim, op.value_scale, key + kv.page_size * dim);
    }
  });
}

}  // namespace
}  // namespace pdspec
