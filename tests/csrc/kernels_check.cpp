// Checks every instruction set against plain loops, where Python cannot: under sanitizers, and under emulation.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "kernels/cpu.h"
#include "kernels/parts.h"

using namespace pdspec;
using Floats = std::vector<float>;
using Longs = std::vector<int64_t>;

constexpr float kScale = 0.2f;  // of attention's scores

static std::mt19937 generator(1);

template <class T = float>
static std::vector<T> noise(size_t count) {
  std::vector<T> values(count);
  for (T& value : values) assign(value, std::normal_distribution<float>()(generator));
  return values;
}

static void expect_near(const char* what, double got, double wanted) {
  if (std::abs(got - wanted) <= 2e-4 * (1 + std::abs(wanted))) return;
  std::printf("%s: %g, not %g\n", what, got, wanted);
  std::exit(1);
}

static double activation(Gate gate, double x) {
  if (gate == Gate::silu) return x / (1 + std::exp(-x));
  return 0.5 * x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

// With no room to spare, so that the sanitizer sees a read past the end.
static std::vector<uint8_t> allocate(const Cpu& cpu, Packed& weight) {
  weight.stream_distance = cpu.stream_bytes(weight);
  std::vector<uint8_t> bytes(kStreams * weight.stream_distance);
  weight.data = bytes.data();
  return bytes;
}

template <class T>
static void check_linear(Cpu& cpu, DType dtype, Gate gate, int64_t num_tokens) {
  const int64_t outputs = 75, inputs = 53;
  const auto matrix = noise<T>(outputs * inputs), up = noise<T>(outputs * inputs);
  Packed weight{nullptr, nullptr, outputs, inputs, dtype, gate};
  const auto packed = allocate(cpu, weight);
  Floats x = noise(num_tokens * inputs), out(num_tokens * outputs);
  cpu.pack({matrix.data(), up.data(), weight});
  cpu.run(Linear{x.data(), weight, out.data()}, num_tokens);
  for (int64_t i = 0; i < num_tokens * outputs; ++i) {
    double first = 0, second = 0;
    for (int64_t k = 0; k < inputs; ++k) {
      first += x[i / outputs * inputs + k] * to_float(matrix[i % outputs * inputs + k]);
      second += x[i / outputs * inputs + k] * to_float(up[i % outputs * inputs + k]);
    }
    expect_near("linear", out[i], gate == Gate::none ? first : activation(gate, first) * second);
  }
}

static double value_of(Codes kind, uint8_t code) {
  constexpr double kFp4[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (kind == Codes::fp4) return code < 8 ? kFp4[code] : -kFp4[code - 8];
  if (kind == Codes::fp8) return to_float(F8{code});
  return code - (kind == Codes::int4 ? 8 : 128);
}

// The activations are ones that int8 holds exactly. Integer codes have zero points, and a group may be partial.
static void check_quantized(Cpu& cpu, Codes kind, int64_t group_size, bool integer_dots, int64_t num_tokens) {
  const int64_t outputs = 37, inputs = 150, width = 2 * cpu.lanes();
  const int64_t groups = ceil_div(inputs, group_size);
  const bool has_zeros = kind == Codes::int4 || kind == Codes::int8;
  std::vector<uint8_t> codes(outputs * inputs);
  for (uint8_t& code : codes) code = generator() & (kind == Codes::int8 ? 255 : kind == Codes::fp8 ? 0xbf : 15);
  Floats scales = noise(round_up(outputs, width) * groups);
  for (float& scale : scales) scale /= 64;
  std::vector<int8_t> zeros(scales.size());
  for (int8_t& zero : zeros) zero = has_zeros ? int(generator() % 16) - 8 : 0;
  const auto weight_at = [&](int64_t output, int64_t input) {
    const int64_t at = (output / width * groups + input / group_size) * width + output % width;
    return (value_of(kind, codes[output * inputs + input]) - zeros[at]) * scales[at];
  };

  Packed weight{nullptr, nullptr, outputs, inputs, DType::f8, Gate::none};
  weight.quant = {kind,    group_size,  scales.data(), DType::f32, has_zeros ? zeros.data() : nullptr,
                  nullptr, integer_dots};
  const auto packed = allocate(cpu, weight);
  cpu.pack({codes.data(), nullptr, weight});
  Floats x(num_tokens * inputs), out(num_tokens * outputs), last_row(inputs);
  for (float& value : x) value = float(generator() % 3) - 1;
  cpu.run(Linear{x.data(), weight, out.data()}, num_tokens);
  for (int64_t i = 0; i < num_tokens * outputs; ++i) {
    double sum = 0;
    for (int64_t k = 0; k < inputs; ++k) sum += x[i / outputs * inputs + k] * weight_at(i % outputs, k);
    expect_near("quantised linear", out[i], sum);
  }
  const int64_t last = outputs - 1;
  cpu.run(Embed{weight, &last, last_row.data()}, 1);
  for (int64_t k = 0; k < inputs; ++k) expect_near("quantised embedding", last_row[k], weight_at(last, k));
}

// Every instruction set must choose the portable one's codes and scales.
static void check_search(Cpu& cpu, Codes kind, const Floats& peaks) {
  const int64_t outputs = 37, inputs = 75, group_size = 32;
  const Floats matrix = noise(outputs * inputs);
  const auto search = [&](Cpu& searcher) {
    std::pair found{std::vector<uint8_t>(matrix.size()), std::vector<uint16_t>(outputs * ceil_div(inputs, group_size))};
    searcher.search_scales({matrix.data(), DType::f32, outputs, inputs, group_size, kind, peaks.data(),
                            int64_t(peaks.size()), found.first.data(), found.second.data()});
    return found;
  };
  Cpu portable("portable", 1);
  expect_near("searched codes and scales", search(cpu) == search(portable), true);
}

// Tokens 0 to 39 are a prompt; the rest are siblings that each see the prompt and themselves. The angles are all zero.
template <class T>
static void check_attention(Cpu& cpu, DType dtype, int64_t dim) {
  const int64_t num_tokens = 45, page_size = 5, q_heads = 3;
  const std::vector<int32_t> pages{8, 1, 7, 2, 6, 3, 5, 4, 0};
  std::vector<T> pool(pages.size() * 2 * page_size * dim);
  const LayerKv kv{pool.data(), dtype, 2 * page_size * dim, 0, 1, page_size, dim};
  Floats qkv = noise(num_tokens * (q_heads + 2) * dim), table(dim), q(num_tokens * q_heads * dim), out(q.size());
  std::fill_n(table.begin(), dim / 2, 1.f);
  Longs zeros(num_tokens), slots, prefixes;
  std::vector<uint64_t> masks;
  for (int64_t token = 0; token < num_tokens; ++token) {
    slots.push_back(pages[token / page_size] * page_size + token % page_size);
    prefixes.push_back(least(token, 40));
    masks.push_back(uint64_t{1} << (token - prefixes[token]));
  }
  cpu.run(Rope{qkv.data(), table.data(), nullptr, nullptr, 0, zeros.data(), slots.data(), kv, q_heads, q.data()},
          num_tokens);
  cpu.run(Attention{q.data(), kv, pages.data(), 0, zeros.data(), prefixes.data(), masks.data(), q_heads, 0, kScale,
                    out.data()},
          num_tokens);
  const auto stored = [&](int64_t token, int64_t head, int64_t d) {
    T value;
    assign(value, qkv[(token * (q_heads + 2) + head) * dim + d]);
    return to_float(value);
  };
  for (int64_t query = 0; query < num_tokens * q_heads; ++query) {
    const int64_t token = query / q_heads;
    std::vector<double> sums(dim);
    double total = 0;
    for (int64_t key = 0; key <= token; ++key) {
      if (key >= prefixes[token] && key != token) continue;
      double score = 0;
      for (int64_t d = 0; d < dim; ++d) score += qkv[(query + 2 * token) * dim + d] * stored(key, q_heads, d);
      const double weight = std::exp(score * kScale);
      total += weight;
      for (int64_t d = 0; d < dim; ++d) sums[d] += weight * stored(key, q_heads + 1, d);
    }
    for (int64_t d = 0; d < dim; ++d) expect_near("attention", out[query * dim + d], sums[d] / total);
  }
}

// The tokens are a part's last key as far from its number as a mask can put it, a chain across the cut, and a short
// context. Several threads split their keys, and must get the bits of one thread, which does not.
static void check_long_attention(const std::string& name, int64_t window) {
  const int64_t slots = kKeysPerPart + 63, dim = 6;
  const std::vector<int32_t> pages{0};
  Floats pool = noise(2 * slots * dim);
  const LayerKv kv{pool.data(), DType::f32, 2 * slots * dim, 0, 1, slots, dim};
  const Longs req_indices{0, 0, 0}, prefixes{kKeysPerPart - 1, kKeysPerPart - 9, 5};
  const std::vector<uint64_t> masks{uint64_t{1} << 63, ~uint64_t{0}, 1};
  const Floats q = noise(3 * dim);
  Floats out(q.size()), unsplit(q.size());
  Attention op{q.data(),     kv, pages.data(), 0,      req_indices.data(), prefixes.data(),
               masks.data(), 1,  window,       kScale, out.data()};
  Cpu(name, 3).run(op, 3);
  op.out = unsplit.data();
  Cpu(name, 1).run(op, 3);
  expect_near("split attention's bits", out == unsplit, true);

  for (int64_t token = 0; token < 3; ++token) {
    Longs visible;
    for (int64_t slot = 0; slot < least(slots, prefixes[token] + 64); ++slot)
      if (slot < prefixes[token] || masks[token] >> (slot - prefixes[token]) & 1) visible.push_back(slot);
    if (window) visible.erase(visible.begin(), visible.end() - least(window, visible.size()));
    std::vector<double> sums(dim);
    double total = 0;
    for (int64_t slot : visible) {
      double score = 0;
      for (int64_t d = 0; d < dim; ++d) score += q[token * dim + d] * pool[slot * dim + d];
      const double weight = std::exp(score * kScale);
      total += weight;
      for (int64_t d = 0; d < dim; ++d) sums[d] += weight * pool[(slots + slot) * dim + d];
    }
    for (int64_t d = 0; d < dim; ++d) expect_near("long attention", out[token * dim + d], sums[d] / total);
  }
}

// Packs row-major float32 matrices, and keeps their memory.
struct Matrices {
  Cpu& cpu;
  std::vector<std::vector<uint8_t>> memory = {};

  Packed pack(const Floats& matrix, int64_t outputs, const Floats* up = nullptr) {
    Packed weight{
        nullptr, nullptr, outputs, int64_t(matrix.size()) / outputs, DType::f32, up ? Gate::silu : Gate::none};
    memory.push_back(allocate(cpu, weight));
    cpu.pack({matrix.data(), up ? up->data() : nullptr, weight});
    return weight;
  }
};

template <class T>
static double dot(const float* a, const T* b, int64_t size) {
  double sum = 0;
  for (int64_t i = 0; i < size; ++i) sum += double(a[i]) * b[i];
  return sum;
}

// Each token takes the best three of five experts, of which the first is another rank's.
static void check_experts(Cpu& cpu, int64_t num_tokens) {
  const int64_t experts = 5, top_k = 3, hidden = 11, size = 7;
  Matrices matrices{cpu};
  std::vector<Floats> gates, ups, downs;
  std::vector<Expert> packed;
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (auto* each : {&gates, &ups, &downs}) each->push_back(noise(hidden * size));
    const Packed gate_up = matrices.pack(gates.back(), size, &ups.back());
    packed.push_back({{gate_up, nullptr}, {matrices.pack(downs.back(), hidden), nullptr}});
  }
  const Floats x = noise(num_tokens * hidden), logits = noise(num_tokens * experts);
  Floats weights(num_tokens * top_k), out(x.size());
  std::vector<int32_t> chosen(weights.size());
  Longs slots(num_tokens), loads(experts);
  cpu.run(Route{logits.data(), nullptr, experts, top_k, 1, 1, false, false, 1, slots.data(), 0, loads.data(),
                chosen.data(), weights.data()},
          num_tokens);
  cpu.run(Experts{x.data(), hidden, &packed[1], 1, experts - 1, chosen.data(), weights.data(), top_k, x.data(), nullptr,
                  out.data()},
          num_tokens);

  for (int64_t token = 0; token < num_tokens; ++token) {
    const float* own_x = &x[token * hidden];
    const float* own_logits = &logits[token * experts];
    std::vector<double> sums(own_x, own_x + hidden), gated(size);
    for (int64_t expert = 1; expert < experts; ++expert) {
      const auto is_better = [&](float logit) { return logit > own_logits[expert]; };
      if (std::count_if(own_logits, own_logits + experts, is_better) >= top_k) continue;
      double total = 0;
      for (int64_t i = 0; i < experts; ++i) total += std::exp(own_logits[i] - own_logits[expert]);
      for (int64_t i = 0; i < size; ++i)
        gated[i] = activation(Gate::silu, dot(&gates[expert][i * hidden], own_x, hidden)) *
                   dot(&ups[expert][i * hidden], own_x, hidden);
      for (int64_t i = 0; i < hidden; ++i) sums[i] += dot(&downs[expert][i * size], gated.data(), size) / total;
    }
    for (int64_t i = 0; i < hidden; ++i) expect_near("experts", out[token * hidden + i], sums[i]);
  }
}

// A prompt, against each head's keys and values made in full. The angles are all zero.
static void check_latent(Cpu& cpu, int64_t latent) {
  const int64_t num_tokens = 70, heads = 2, nope = 5, rope = 4, value = 3, dim = latent + rope;
  Matrices matrices{cpu};
  std::vector<Floats> keys_up, values_up;  // [latent, nope] and [value, latent]
  std::vector<Packed> packed_keys, packed_values;
  for (int64_t head = 0; head < heads; ++head) {
    packed_keys.push_back(matrices.pack(keys_up.emplace_back(noise(latent * nope)), latent));
    packed_values.push_back(matrices.pack(values_up.emplace_back(noise(value * latent)), value));
  }
  const Floats q = noise(num_tokens * heads * (nope + rope)), compressed = noise(num_tokens * dim);
  const Floats table{1, 1, 0, 0}, norm(latent, 0.25f);
  Floats pool(num_tokens * dim), out(num_tokens * heads * value);
  const LayerKv kv{pool.data(), DType::f32, num_tokens * dim, 0, 1, num_tokens, dim, latent};
  const std::vector<int32_t> pages{0};
  const std::vector<uint64_t> masks(num_tokens, 1);
  Longs zeros(num_tokens), slots;
  for (int64_t token = 0; token < num_tokens; ++token) slots.push_back(token);
  cpu.run(StoreLatent{compressed.data(), table.data(), norm.data(), 0, false, zeros.data(), slots.data(), kv, 1},
          num_tokens);
  const Attention attention{q.data(), kv, pages.data(), 0,         zeros.data(), slots.data(), masks.data(),
                            heads,    0,  kScale,       out.data()};
  cpu.run(LatentAttention{attention, packed_keys.data(), packed_values.data(), table.data(), zeros.data(), false},
          num_tokens);

  for (int64_t query = 0; query < num_tokens * heads; ++query) {
    const int64_t head = query % heads;
    const float* own_q = &q[query * (nope + rope)];
    std::vector<double> sums(value);
    double total = 0;
    for (int64_t key = 0; key <= query / heads; ++key) {
      const float* stored = &compressed[key * dim];
      const double scale = norm[0] / std::sqrt(dot(stored, stored, latent) / latent);
      double score = dot(own_q + nope, stored + latent, rope);
      for (int64_t i = 0; i < latent; ++i) score += scale * stored[i] * dot(&keys_up[head][i * nope], own_q, nope);
      const double weight = std::exp(score * kScale);
      total += weight;
      for (int64_t i = 0; i < value; ++i) sums[i] += weight * scale * dot(&values_up[head][i * latent], stored, latent);
    }
    for (int64_t i = 0; i < value; ++i) expect_near("latent attention", out[query * value + i], sums[i] / total);
  }
}

static void check_norm(Cpu& cpu) {
  Floats x(20 * 37, 1.f), residual(x.size(), 2.f), weight = noise(37), out(x.size());
  cpu.run(Norm{x.data(), residual.data(), weight.data(), out.data(), 37, 7.f}, 20);
  for (size_t i = 0; i < out.size(); ++i) expect_near("norm", out[i], 0.75 * weight[i % 37]);
}

// A prompt and then a tree's accepted path, against the same tokens as one prompt. Pages hold three rows of a head.
static void check_delta_net(Cpu& cpu, int64_t value_dim) {
  const StateShape shape{1, 2, 2, 5, value_dim, 4, 4};
  const int64_t heads = shape.key_heads, page_floats = 3 * value_dim, outputs = heads * shape.group * value_dim;
  const int64_t pages_each = (shape.node_at(1, 0) + page_floats - 1) / page_floats;
  Floats pool((1 + 4 * pages_each) * heads * page_floats);
  std::vector<int32_t> pages;  // two requests' own, and then their snapshots'
  for (int64_t page = 4 * pages_each; page > 0; --page) pages.push_back(int32_t(page));
  const Longs snapshot_at{4, 4}, tentative{0, 0};
  const StateCache cache{shape,
                         pool.data(),
                         heads * page_floats,
                         page_floats,
                         pages.data(),
                         pages_each,
                         &pages[2 * pages_each],
                         pages_each,
                         snapshot_at.data(),
                         tentative.data()};
  const Floats conv = noise(heads * shape.conv_size * shape.channels()), rates(4, 0.1f), biases = noise(4);
  const Floats norm = noise(value_dim);
  const DeltaWeights weights{conv.data(), rates.data(), biases.data(), norm.data(), 1e-6f};

  const int64_t x_size = heads * shape.projected(), ba_size = heads * 2 * shape.group;
  Floats x = noise(6 * x_size), ba = noise(6 * ba_size), tree_out(6 * outputs), plain_out(5 * outputs);
  const Longs first(6, 0), second(5, 1), prefixes{0, 1, 2, 2, 2, 2}, positions{0, 1, 2, 3, 4};
  const std::vector<uint64_t> masks{1, 1, 1, 0b11, 0b101, 0b1101}, plain(5, 1);
  cpu.run(
      DeltaNet{cache, weights, 0, x.data(), ba.data(), first.data(), prefixes.data(), masks.data(), tree_out.data()},
      6);
  const Longs drafts{3}, root{2}, path{0, 2, 3, 0}, depth{2};
  cpu.run(CommitStates{cache, weights, 1, first.data(), drafts.data(), root.data(), path.data(), depth.data(), 4}, 1);

  x.erase(x.begin() + 3 * x_size, x.begin() + 4 * x_size);  // the rejected node
  ba.erase(ba.begin() + 3 * ba_size, ba.begin() + 4 * ba_size);
  cpu.run(
      DeltaNet{cache, weights, 0, x.data(), ba.data(), second.data(), positions.data(), plain.data(), plain_out.data()},
      5);
  for (int64_t i = 0; i < 2 * outputs; ++i)
    expect_near("delta net", tree_out[4 * outputs + i], plain_out[3 * outputs + i]);
  const auto value = [&](int64_t list, int64_t place) {
    return pool[pages[list * pages_each + place / page_floats] * heads * page_floats + place % page_floats];
  };
  for (int64_t place = 0; place < shape.window_at(1); ++place) {
    expect_near("state", value(0, place), value(1, place));
    expect_near("snapshot", value(2, place), value(3, place));
  }
  expect_near("window", value(2, shape.window_at(1) - shape.channels()), x[3 * x_size]);
}

// Prints its samples, which the test compares with the reference's.
static void print_samples(Cpu& cpu) {
  const int64_t rows = 16, vocab = 101;
  Floats logits, settings;
  Longs counter, tokens(rows);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t token = 0; token < vocab; ++token) logits.push_back(float(token * 37 % vocab) / 32);
    settings.insert(settings.end(), {0.9f, 60, 0.9f, 0.05f});
    counter.push_back(row);
  }
  cpu.run(
      Sample{logits.data(), vocab, settings.data(), counter.data(), counter.data(), nullptr, 1, tokens.data(), nullptr},
      rows);
  for (int64_t token : tokens) std::printf(" %d", int(token));
}

int main() {
  for (const auto& name : Cpu::instruction_sets()) {
    Cpu cpu(name, 3);
    for (DType dtype : {DType::f32, DType::bf16, DType::f16})
      with_type(dtype, [&](auto type) {
        for (int64_t num_tokens : {1, 2, 5, 12, 25, 100})
          for (Gate gate : {Gate::none, Gate::silu, Gate::gelu_tanh})
            check_linear<decltype(type)>(cpu, dtype, gate, num_tokens);
        for (int64_t dim : {6, 64}) check_attention<decltype(type)>(cpu, dtype, dim);
      });
    for (int64_t dim : {6, 64}) check_attention<F8>(cpu, DType::f8, dim);
    for (int64_t group_size : {16, 32, 128})
      for (int64_t num_tokens : {1, 2, 3, 4, 5, 13}) {
        for (Codes kind : {Codes::int4, Codes::int8, Codes::fp4})
          for (bool integer_dots : {false, true}) check_quantized(cpu, kind, group_size, integer_dots, num_tokens);
        check_quantized(cpu, Codes::fp8, group_size, false, num_tokens);
      }
    check_search(cpu, Codes::int4, {-8, -8.5, -7});
    check_search(cpu, Codes::int8, {-127, -125});
    check_search(cpu, Codes::fp8, {448, 384});
    for (int64_t window : {0, 20, 100}) check_long_attention(name, window);
    for (int64_t num_tokens : {1, 9, 300}) check_experts(cpu, num_tokens);
    for (int64_t latent : {7, 64}) check_latent(cpu, latent);
    for (int64_t value_dim : {3, 130}) check_delta_net(cpu, value_dim);
    for (int repeat = 0; repeat < 300; ++repeat) check_norm(cpu);  // many short jobs, to race the thread pool
    std::printf("%s", name.c_str());
    print_samples(cpu);
    std::puts("");
  }
}
