// The seeded sampler. pdspec/kernels/reference/sampler.py defines it; the hash here must match that one.
#pragma once

#include "simd.h"

namespace pdspec {
namespace {

template <class U>
PDSPEC_INLINE U mix(U x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

class Noise {
 public:
  Noise(uint64_t seed, uint32_t position)
      : inner_(mix(mix(uint32_t(seed) ^ 0x9e3779b9u) + position)), outer_(mix(mix(uint32_t(seed >> 32) + inner_))) {}

  Vec gumbel(Words tokens) const {
    const Words bits = mix(mix(tokens + inner_) ^ outer_);
    const Vec v = (__builtin_convertvector(Ints(bits >> 1), Vec) + 0.5f) * 0x1.fffffep-32f;
    // -log(1 - v). Rare tokens win on the smallest v, where 1 - v would lose the digits.
    const Vec series = v * (1.f + v * (0.5f + v * (1.f / 3 + v * 0.25f)));
    return -log(v < 1.f / 32 ? series : -log(1.f - v));
  }

 private:
  uint32_t inner_, outer_;
};

// The lowest z at most 0 that has less than `limit` of the weight strictly above it; null weights are all 1.
// It bisects the bits of -z, which rise with its size, and so needs no sort.
inline float cutoff(const float* z, const float* weights, int64_t count, float limit) {
  uint32_t size = 0;
  for (uint32_t bit = 1u << 30; bit; bit >>= 1) {
    if ((size | bit) > bits_as<uint32_t>(kInfinity)) continue;
    const float trial = -bits_as<float>(size | bit);
    Vec above[2] = {};
    for (int64_t i = 0; i < count; i += kPanel)
      for (int half = 0; half < 2; ++half) {
        const int64_t at = i + half * kLanes;
        above[half] += load(z + at) > trial ? (weights ? load(weights + at) : splat(1.f)) : Vec{};
      }
    if (sum_lanes(above[0] + above[1]) < limit) size |= bit;
  }
  return -bits_as<float>(size);
}

// Writes exp(z - shift), or 0 where z is under `floor`. Returns the sum.
inline float weigh(const float* z, int64_t count, float shift, float floor, float* weights) {
  Vec sum{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weight = load(z + i) >= floor ? exp(load(z + i) - shift) : Vec{};
    store(weights + i, weight);
    sum += weight;
  }
  return sum_lanes(sum);
}

inline void filter_and_perturb(const Sample& op, int64_t row, float* z, float* weights, int64_t count) {
  const float* settings = op.settings + 4 * row;
  const float temperature = settings[0];
  const float top_k = settings[1];
  const float top_p = settings[2];
  const float min_p = settings[3];
  const float best = max_of(z, count);
  for (int64_t i = 0; i < count; i += kLanes) store(z + i, (load(z + i) - best) / temperature);

  float floor = top_k > 0 ? cutoff(z, nullptr, count, top_k) : -kInfinity;
  if (top_p < 1) {
    const float total = weigh(z, count, 0, floor, weights);
    floor = __builtin_fmaxf(floor, cutoff(z, weights, count, top_p * total));
  }
  if (min_p > 0) floor = __builtin_fmaxf(floor, __builtin_logf(min_p));

  const Noise noise(op.seeds[row], uint32_t(op.positions[row]));
  Words lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  for (int64_t i = 0; i < count; i += kLanes) {
    Words tokens = lane + uint32_t(i);
    for (int j = 0; op.ids && j < least(kLanes, op.vocab - i); ++j) tokens[j] = op.ids[i + j];
    store(z + i, load(z + i) >= floor ? load(z + i) + noise.gumbel(tokens) : splat(-kInfinity));
  }
}

inline void sample(const Sample& op, int64_t row, float* scratch) {
  const int64_t count = round_up(op.vocab, kPanel);
  float* z = scratch;
  float* weights = scratch + count;
  for (int64_t i = 0; i < count; i += kLanes)
    store(z + i, load(op.logits + row * op.vocab + i, op.vocab - i, -kInfinity));
  if (op.settings[4 * row] > 0) filter_and_perturb(op, row, z, weights, count);

  float normaliser = 0;
  for (int64_t place = 0; place < op.count; ++place) {
    const float best = max_of(z, count);
    int64_t token = 0;  // the lowest id wins a tie
    while (token < op.vocab && z[token] != best) ++token;
    token %= op.vocab;  // a row of NaN still gives a valid id
    op.tokens[row * op.count + place] = op.ids ? op.ids[token] : token;
    if (op.logprobs) {
      if (place == 0) normaliser = best + __builtin_logf(weigh(z, count, best, -kInfinity, weights));
      op.logprobs[row * op.count + place] = best - normaliser;
    }
    z[token] = __builtin_nanf("");  // taken: it compares as neither larger nor equal
  }
}

}  // namespace
}  // namespace pdspec
