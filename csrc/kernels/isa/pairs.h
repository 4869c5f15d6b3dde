// Products of bf16 pairs, for processors that have them. A pair travels in the bits of one float lane.
#pragma once

#include "simd.h"

namespace pdspec {
namespace {

#if defined(PDSPEC_avx512_bf16)
constexpr bool kMultipliesPairs = true;

// In each lane, c plus the products of the first halves and of the second halves.
PDSPEC_INLINE Vec dot_add(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }

// An odd count is padded with a zero.
inline void pair_up(const float* x, int64_t count, float* pairs) {
  for (int64_t i = 0; i < count; i += kPanel) {
    const Vec low = load(x + i, count - i);
    const Vec high = load(x + i + kLanes, count - i - kLanes);
    store(pairs + i / 2, Vec(_mm512_cvtne2ps_pbh(high, low)), ceil_div(count - i, 2));
  }
}
#else
constexpr bool kMultipliesPairs = false;
constexpr Vec (*dot_add)(Vec, Vec, Vec) = nullptr;
constexpr void (*pair_up)(const float*, int64_t, float*) = nullptr;
#endif

}  // namespace
}  // namespace pdspec
