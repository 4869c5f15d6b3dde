// Integer dot products, in each instruction set's own way.
//
// Each 32-bit lane is one output. It takes four levels and four int8 activations at a time, so nothing is ever summed
// across lanes. Activations stay within +-127, and every sum is exact.
#pragma once

#include "levels.h"

namespace pdspec {
namespace {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

// Whether a block's scale must also cover the sum of inputs 0 and 1, that of 2 and 3, and so on.
template <Codes C>
constexpr bool kBoundsPairs = false;

#if defined(PDSPEC_avx512_vnni)
constexpr int kIntegerRows = 6;

template <Codes C>
struct Dot {
  static constexpr int kOffset = middle_level(C);  // what `add` finds in a level whose value is 0
  static constexpr int64_t kMostInputs = kLargestBlock;

  Words levels;

  PDSPEC_INLINE static Ints begin(int32_t start) { return start + Ints{}; }
  PDSPEC_INLINE static Ints end(Ints sums, int32_t) { return sums; }
  // Around the intrinsic, GCC copies each sum to another register and back.
  PDSPEC_INLINE void add(Ints& sums, Ints x) const { asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(x)); }
};

#elif defined(PDSPEC_avx512) || defined(PDSPEC_avx2)

// pair_products multiplies unsigned bytes by signed ones, and adds neighbours. It saturates.
#if defined(PDSPEC_avx512)
constexpr int kIntegerRows = 6;

PDSPEC_INLINE Shorts pair_products(Words a, Ints b) { return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
PDSPEC_INLINE Ints pair_sums(Shorts x) { return Ints(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1))); }
#else
constexpr int kIntegerRows = 4;

PDSPEC_INLINE Shorts pair_products(Words a, Ints b) { return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
PDSPEC_INLINE Ints pair_sums(Shorts x) { return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1))); }
#endif

// Or the compiler regroups the additions, keeps every product alive, and spills.
PDSPEC_INLINE void settle(Ints& sums) { asm("" : "+v"(sums)); }

// Four-bit levels are so small that a block's products are summed in 16 bits, and widened once.
template <Codes C>
struct Dot {
  static constexpr int kOffset = middle_level(C);
  static constexpr int64_t kMostInputs = C == Codes::int4 ? 32 : 16;
  static_assert(kMostInputs / 2 * (2 * kOffset) * 127 < 1 << 15);

  Words levels;

  PDSPEC_INLINE static Ints begin(int32_t) { return Ints{}; }
  PDSPEC_INLINE static Ints end(Ints sums, int32_t start) { return pair_sums(Shorts(sums)) + start; }
  PDSPEC_INLINE void add(Ints& sums, Ints x) const {
    sums = Ints(Shorts(sums) + pair_products(levels, x));
    settle(sums);
  }
};

// Eight-bit levels could saturate even one pair. They cannot if its activations add up to at most 128, either way.
template <>
constexpr bool kBoundsPairs<Codes::int8> = true;

template <>
struct Dot<Codes::int8> {
  static constexpr int kOffset = middle_level(Codes::int8);
  static constexpr int64_t kMostInputs = kLargestBlock;

  Words levels;

  PDSPEC_INLINE static Ints begin(int32_t start) { return start + Ints{}; }
  PDSPEC_INLINE static Ints end(Ints sums, int32_t) { return sums; }
  PDSPEC_INLINE void add(Ints& sums, Ints x) const {
    sums += pair_sums(pair_products(levels, x));
    settle(sums);
  }
};

#else
constexpr int kIntegerRows = 4;

// Both sides are signed.
PDSPEC_INLINE Ints add_quads(Ints sums, Words a, Ints b) {
#if defined(PDSPEC_neon_dot)
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b)));
#elif defined(PDSPEC_neon)
  const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(a)), vget_low_s8(int8x16_t(b)));
  const int16x8_t high = vmull_high_s8(int8x16_t(a), int8x16_t(b));
  return Ints(vpadalq_s16(int32x4_t(sums), vpaddq_s16(low, high)));
#else
  for (int shift = 0; shift < 32; shift += 8) sums += (Ints(a << shift) >> 24) * (Ints(Words(b) << shift) >> 24);
  return sums;
#endif
}

template <Codes C>
struct Dot {
  static constexpr int kOffset = C == Codes::int8 ? 0 : middle_level(C);
  static constexpr int64_t kMostInputs = kLargestBlock;

  Words levels;

  PDSPEC_INLINE static Ints begin(int32_t start) { return start + Ints{}; }
  PDSPEC_INLINE static Ints end(Ints sums, int32_t) { return sums; }
  PDSPEC_INLINE void add(Ints& sums, Ints x) const {
    sums = add_quads(sums, C == Codes::int8 ? levels ^ 0x80808080u : levels, x);
  }
};
#endif

}  // namespace
}  // namespace pdspec
