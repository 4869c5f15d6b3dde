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

// The result has the first of each pair, and then the second of each.
inline void rotate(const float* x, const float* angles, int64_t size, bool interleaved, float* __restrict out) {
  const int64_t half = size / 2;
  float in_halves[kLargestHead];
  if (interleaved) {
    for (int64_t i = 0; i < size; ++i) in_halves[i % 2 * half + i / 2] = x[i];
    x = in_halves;
  }
  const float* cos = angles;
  const float* sin = angles + half;
  for (int64_t i = 0; i < half; ++i) out[i] = x[i] * cos[i] - x[half + i] * sin[i];
  for (int64_t i = 0; i < half; ++i) out[half + i] = x[half + i] * cos[i] + x[i] * sin[i];
}

inline void rotate_head(const Rope& op, const float* head, const float* weight, const float* angles,
                        float* __restrict out) {
  float normed[kLargestHead];
  if (weight) {
    rms_norm(head, weight, op.eps, op.kv.head_dim, normed);
    head = normed;
  }
  rotate(head, angles, op.rotated, false, out);
  for (int64_t i = op.rotated; i < op.kv.head_dim; ++i) out[i] = head[i];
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
  const float* angles = op.table + op.positions[token] * op.rotated;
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
      store_head(v + h * dim, dim, op.value_scale, key + kv.value_offset());
    }
  });
}

inline void store_latent(const StoreLatent& op, int64_t token) {
  const LayerKv& kv = op.kv;
  const int64_t rope_dim = kv.head_dim - kv.latent_dim;
  const int64_t slot = op.slots[token];
  const float* compressed = op.compressed + token * kv.head_dim;
  const float* angles = op.table + op.positions[token] * rope_dim;
  float entry[2 * kLargestHead];
  rms_norm(compressed, op.norm, op.eps, kv.latent_dim, entry);
  rotate(compressed + kv.latent_dim, angles, rope_dim, op.interleaved, entry + kv.latent_dim);
  with_type(kv.dtype, [&](auto type) {
    store_head(entry, kv.head_dim, op.scale, key_at<decltype(type)>(kv, slot / kv.page_size, 0, slot % kv.page_size));
  });
}

}  // namespace
}  // namespace pdspec
