// Latent attention, in the absorbed form for prompts too. pdspec/kernels/reference/latent.py has the arithmetic.
#include "cpu.h"
#include "product.h"

namespace pdspec {
namespace {

constexpr int64_t kTokensAtOnce = 64;     // so that their queries stay in cache between the steps
constexpr int64_t kLeastHeadsInTask = 8;  // with fewer, reading the keys again costs more than a thread saves

// Each head's part of `x` by its own matrix. A token's parts of `x` are `x_step` apart, and those of `out` `out_step`.
void multiply_heads(const Isa& isa, ThreadPool& pool, const Packed* weights, int64_t heads, int64_t num_tokens,
                    const float* x, int64_t x_step, float* out, int64_t out_step) {
  std::vector<Product> products;
  products.reserve(heads);
  for (int64_t head = 0; head < heads; ++head)
    products.emplace_back(isa, Linear{nullptr, weights[head], out + head * out_step, heads * out_step}, num_tokens);
  run_together(pool, products, [&](int64_t head, int64_t token) { return x + (token * heads + head) * x_step; });
}

// There is one KV head, so a few tokens would keep one thread busy. Runs of query heads then each pass for a KV head.
int64_t head_runs(int64_t heads, int64_t num_tokens, int threads) {
  int64_t runs = 1;
  while (runs * num_tokens < threads && heads % (2 * runs) == 0 && heads / (2 * runs) >= kLeastHeadsInTask) runs *= 2;
  return runs;
}

}  // namespace

void Cpu::run(const StoreLatent& op, int64_t num_tokens) {
  for_each_token(num_tokens, [&](int64_t token) { isa_.store_latent(op, token); });
}

void Cpu::run(const LatentAttention& op, int64_t num_tokens) {
  const int64_t heads = op.attention.q_heads;
  const int64_t dim = op.attention.kv.head_dim;
  const int64_t latent_dim = op.attention.kv.latent_dim;
  const int64_t rope_dim = dim - latent_dim;
  const int64_t nope_dim = op.keys_up[0].inputs;
  const int64_t q_dim = nope_dim + rope_dim;
  const int64_t value_dim = op.values_up[0].outputs;
  thread_local Buffer query_buffer, latent_buffer;  // the caller's, which all threads write to
  float* queries = query_buffer.at_least(kTokensAtOnce * heads * dim);
  float* latents = latent_buffer.at_least(kTokensAtOnce * heads * latent_dim);

  for (int64_t first = 0; first < num_tokens; first += kTokensAtOnce) {
    const int64_t count = least(kTokensAtOnce, num_tokens - first);
    const float* q = op.attention.q + first * heads * q_dim;
    multiply_heads(isa_, pool_, op.keys_up, heads, count, q, q_dim, queries, dim);
    for_each_token(count, [&](int64_t token) {
      const float* angles = op.table + op.positions[first + token] * rope_dim;
      for (int64_t i = token * heads; i < (token + 1) * heads; ++i)
        isa_.rotate(q + i * q_dim + nope_dim, angles, rope_dim, op.interleaved, queries + i * dim + latent_dim);
    });

    Attention attention = op.attention;
    attention.q = queries;
    attention.out = latents;
    attention.req_indices += first;
    attention.prefixes += first;
    attention.masks += first;
    attention.kv.heads = head_runs(heads, count, pool_.size());
    attention.kv.head_stride = 0;
    run(attention, count);

    float* out = op.attention.out + first * heads * value_dim;
    multiply_heads(isa_, pool_, op.values_up, heads, count, latents, latent_dim, out, value_dim);
  }
}

}  // namespace pdspec
