// Rounds a matrix to codes. pdspec/kernels/reference/search.py defines it, and this must give the same bits.
//
// Each lane is one output. Nothing is fused and nothing is summed across lanes, so all instruction sets agree.
#pragma once

#include "../panels.h"
#include "simd.h"

namespace pdspec {
namespace {

// The nearest value that a code has.
template <Codes C>
PDSPEC_INLINE Vec nearest_value(Vec x) {
  if constexpr (C == Codes::fp8) {
    const Vec clamped = smaller(larger(x, splat(-448.f)), splat(448.f));
    const Vec power = larger(Vec(Words(clamped) & 0x7f800000u), splat(0x1p-6f));
    const Vec big = power * 0x1.8p20f;  // whose ulp is an eighth of the power
    return clamped + big - big;
  } else {
    constexpr float kMiddle = middle_level(C);
    return nearest(smaller(larger(x, splat(-kMiddle)), splat(kMiddle - 1)));
  }
}

template <Codes C>
PDSPEC_INLINE uint8_t code_of(float value) {
  if constexpr (C != Codes::fp8) return uint8_t(int(value) + middle_level(C));
  F8 code;
  assign(code, value);
  return code.bits;
}

PDSPEC_INLINE Vec inverse_or_zero(Vec x) { return magnitude(x) > 1e-30f ? 1.f / x : Vec{}; }

template <Codes C>
PDSPEC_INLINE Vec best_scale(const ScaleSearch& op, const Vec* group) {
  Vec highest{}, lowest{};
  for (int64_t i = 0; i < op.group_size; ++i) {
    highest = larger(group[i], highest);
    lowest = smaller(group[i], lowest);
  }
  const Vec inverse = inverse_or_zero(highest > -lowest ? highest : lowest);

  Vec best{}, best_gain{};
  for (int64_t attempt = 0; attempt < op.tries; ++attempt) {
    const Vec factor = inverse * op.peaks[attempt];
    Vec products{}, squares{};
    for (int64_t i = 0; i < op.group_size; ++i) {
      const Vec value = nearest_value<C>(group[i] * factor);
      const Vec weighted = value * magnitude(group[i] * inverse);
      products += group[i] * weighted;
      squares += value * weighted;
    }
    const Vec scale = products / larger(squares, splat(1.f));
    const Vec gain = scale * products;
    const Ints better = attempt == 0 ? Ints{} - 1 : gain > best_gain;
    best = better ? scale : best;
    best_gain = better ? gain : best_gain;
  }
  return best;
}

template <Codes C>
void search_outputs(const ScaleSearch& op, int64_t first_output) {
  const int64_t outputs = least(kLanes, op.outputs - first_output);
  const int64_t groups = ceil_div(op.inputs, op.group_size);
  Vec group[kLargestSearchedGroup];  // [inputs], once it is transposed
  for (int64_t number = 0; number < groups; ++number) {
    const int64_t first = number * op.group_size;
    for (int64_t i = 0; i < op.group_size; i += kLanes) {
      with_type(op.dtype, [&](auto type) {
        const auto* from = static_cast<const decltype(type)*>(op.matrix) + first_output * op.inputs + first + i;
        for (int lane = 0; lane < kLanes; ++lane)
          group[i + lane] = lane < outputs ? load(from + lane * op.inputs, op.inputs - first - i) : Vec{};
      });
      transpose(group + i);
    }

    Vec scale = best_scale<C>(op, group);
    for (int lane = 0; lane < outputs; ++lane) {
      Bf16 stored;
      assign(stored, scale[lane]);
      op.scales[(first_output + lane) * groups + number] = stored.bits;
      scale[lane] = to_float(stored);
    }

    const Vec inverse = inverse_or_zero(scale);
    for (int64_t i = 0; i < op.group_size; ++i) group[i] = nearest_value<C>(group[i] * inverse);
    for (int64_t i = 0; i < op.group_size; i += kLanes) {
      transpose(group + i);
      const int64_t count = least(kLanes, op.inputs - first - i);
      for (int lane = 0; lane < outputs && count > 0; ++lane) {
        float values[kLanes];
        uint8_t codes[kLanes];
        store(values, group[i + lane]);
#pragma GCC unroll 1
        for (int k = 0; k < kLanes; ++k) codes[k] = code_of<C>(values[k]);
        uint8_t* to = op.codes + (first_output + lane) * op.inputs + first + i;
        count == kLanes ? __builtin_memcpy(to, codes, kLanes) : __builtin_memcpy(to, codes, count);
      }
    }
  }
}

inline void search_scales(const ScaleSearch& op, int64_t first_output) {
  if (op.kind == Codes::int4) return search_outputs<Codes::int4>(op, first_output);
  if (op.kind == Codes::int8) return search_outputs<Codes::int8>(op, first_output);
  return search_outputs<Codes::fp8>(op, first_output);
}

}  // namespace
}  // namespace pdspec
