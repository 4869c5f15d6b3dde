// An expert layer: route, group the tokens by expert, multiply, and add.
#include <algorithm>

#include "cpu.h"
#include "product.h"

namespace pdspec {
namespace {

// Experts run in waves of about this many rows for each thread, so that a wave's activations stay in cache.
constexpr int64_t kWaveRows = 128;

// A row is one token at one expert that is held here. Rows are sorted by expert, and then by token.
struct Rows {
  std::vector<int64_t> starts;    // [held experts + 1]
  std::vector<int64_t> tokens;    // [rows]
  std::vector<int64_t> of_route;  // [tokens, top_k]: its row, or -1 if another rank has the expert

  Rows(const Experts& op, int64_t num_tokens) : starts(op.count + 1), of_route(num_tokens * op.top_k, -1) {
    const auto held = [&](int64_t route) { return op.chosen[route] - op.first; };
    const auto is_held = [&](int64_t route) { return held(route) >= 0 && held(route) < op.count; };
    const int64_t routes = num_tokens * op.top_k;
    for (int64_t route = 0; route < routes; ++route)
      if (is_held(route)) ++starts[held(route) + 1];
    for (int64_t expert = 0; expert < op.count; ++expert) starts[expert + 1] += starts[expert];

    tokens.resize(starts.back());
    std::vector<int64_t> next = starts;
    for (int64_t route = 0; route < routes; ++route) {
      if (!is_held(route)) continue;
      of_route[route] = next[held(route)]++;
      tokens[of_route[route]] = route / op.top_k;
    }
  }

  Range of(int64_t expert) const { return {starts[expert], starts[expert + 1]}; }
};

// The activations that a matrix's stored columns multiply.
const float* in_order(const ExpertMatrix& matrix, const float* x) {
  if (!matrix.order) return x;
  float* ordered = scratch(matrix.weight.inputs);
  for (int64_t i = 0; i < matrix.weight.inputs; ++i) ordered[i] = x[matrix.order[i]];
  return ordered;
}

// Runs some experts that have rows, in rising order. Returns the outputs of the rows, from the first expert's first.
const float* run_wave(const Isa& isa, ThreadPool& pool, const Experts& op, const Rows& rows,
                      const std::vector<int64_t>& wave) {
  const int64_t first_row = rows.of(wave.front()).begin;
  const int64_t num_rows = rows.of(wave.back()).end - first_row;
  const int64_t size = op.experts[0].gate_up.weight.outputs;
  thread_local Buffer gated_buffer, output_buffer;  // the caller's, which all threads write to
  float* gated = gated_buffer.at_least(num_rows * size);
  float* outputs = output_buffer.at_least(num_rows * op.size);

  std::vector<Product> products;
  products.reserve(wave.size());
  const auto multiply = [&](ExpertMatrix Expert::* matrix, float* out, auto vector_of) {
    products.clear();
    for (const int64_t expert : wave) {
      const Packed& weight = (op.experts[expert].*matrix).weight;
      float* own_out = out + (rows.of(expert).begin - first_row) * weight.outputs;
      products.emplace_back(isa, Linear{nullptr, weight, own_out}, rows.of(expert).size());
    }
    run_together(pool, products, [&](int64_t product, int64_t token) {
      const int64_t expert = wave[product];
      return in_order(op.experts[expert].*matrix, vector_of(rows.of(expert).begin + token));
    });
  };
  multiply(&Expert::gate_up, gated, [&](int64_t row) { return op.x + rows.tokens[row] * op.size; });
  multiply(&Expert::down, outputs, [&](int64_t row) { return gated + (row - first_row) * size; });
  return outputs;
}

}  // namespace

void Cpu::run(const Route& op, int64_t num_tokens) {
  for_each_token(num_tokens, [&](int64_t token) { isa_.route(op, token); });
  for (int64_t token = 0; token < num_tokens; ++token) {
    if (op.slots[token] < op.page_size) continue;  // padding
    for (int64_t i = 0; i < op.top_k; ++i) ++op.loads[op.chosen[token * op.top_k + i]];
  }
}

// Waves follow the experts' numbers, and so do a token's routes. So a token's sum has one order in any batch.
void Cpu::run(const Experts& op, int64_t num_tokens) {
  const Rows rows(op, num_tokens);
  for_each_token(num_tokens, [&](int64_t token) { std::fill_n(op.out + token * op.size, op.size, 0.f); });

  std::vector<int64_t> wave;
  for (int64_t expert = 0; expert < op.count; ++expert) {
    if (rows.of(expert).size()) wave.push_back(expert);
    if (wave.empty()) continue;
    const Range own{rows.of(wave.front()).begin, rows.of(expert).end};
    if (own.size() < kWaveRows * pool_.size() && expert + 1 < op.count) continue;

    const float* outputs = run_wave(isa_, pool_, op, rows, wave);
    for_each_token(num_tokens, [&](int64_t token) {
      for (int64_t route = token * op.top_k; route < (token + 1) * op.top_k; ++route) {
        const int64_t row = rows.of_route[route];
        if (row < own.begin || row >= own.end) continue;
        isa_.add_scaled(outputs + (row - own.begin) * op.size, op.weights[route], op.size, op.out + token * op.size);
      }
    });
    wave.clear();
  }

  if (!op.shared) return;
  for_each_token(num_tokens, [&](int64_t token) {
    const float weight = op.shared_gate ? isa_.sigmoid(op.shared_gate[token]) : 1.f;
    isa_.add_scaled(op.shared + token * op.size, weight, op.size, op.out + token * op.size);
  });
}

}  // namespace pdspec
