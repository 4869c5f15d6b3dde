// One vector type over the compiler's vector extension. Only the width, fused multiply-add and half-precision
// widening differ between instruction sets.
#pragma once

#include "../scalar.h"

#if defined(PDSPEC_avx512) || defined(PDSPEC_avx2)
#include <immintrin.h>
#elif defined(PDSPEC_neon)
#include <arm_neon.h>
#endif

namespace pdspec {
namespace {

// kTileRows rows of two accumulators, and the operands, fill the register file.
#if defined(PDSPEC_avx512)
constexpr int kLanes = 16, kTileRows = 12;
#elif defined(PDSPEC_avx2)
constexpr int kLanes = 8, kTileRows = 6;
#elif defined(PDSPEC_neon)
constexpr int kLanes = 4, kTileRows = 8;
#elif defined(PDSPEC_WIDE)  // lets tests run AVX-512's shapes on any processor
constexpr int kLanes = 16, kTileRows = 12;
#else
constexpr int kLanes = 4, kTileRows = 4;
#endif
constexpr int kPanel = 2 * kLanes;
constexpr float kInfinity = __builtin_inff();

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

template <class V>
PDSPEC_INLINE V load_as(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

PDSPEC_INLINE Vec splat(float x) { return x - Vec{}; }
PDSPEC_INLINE void store(float* to, Vec v) { __builtin_memcpy(to, &v, sizeof v); }
PDSPEC_INLINE Vec load(const float* from) { return load_as<Vec>(from); }

PDSPEC_INLINE Vec load(const Bf16* from) {
#if defined(PDSPEC_avx512)
  return Vec(Words(_mm512_cvtepu16_epi32(load_as<__m256i>(from))) << 16);
#elif defined(PDSPEC_avx2)
  return Vec(Words(_mm256_cvtepu16_epi32(load_as<__m128i>(from))) << 16);
#else
  return Vec(__builtin_convertvector(load_as<Halves>(from), Words) << 16);
#endif
}

PDSPEC_INLINE Vec from_f16(Halves bits) {
#if defined(PDSPEC_avx512)
  return _mm512_cvtph_ps(__m256i(bits));
#elif defined(PDSPEC_avx2)
  return _mm256_cvtph_ps(__m128i(bits));
#elif defined(PDSPEC_neon)
  return vcvt_f32_f16(float16x4_t(bits));
#else
  Vec v;
  for (int i = 0; i < kLanes; ++i) v[i] = to_float(F16{bits[i]});
  return v;
#endif
}

PDSPEC_INLINE Vec load(const F16* from) { return from_f16(load_as<Halves>(from)); }

// With their signs.
PDSPEC_INLINE Halves load_bytes(const void* from) {
#if defined(PDSPEC_avx512)
  return Halves(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
#elif defined(PDSPEC_avx2)
  return Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load_as<int64_t>(from))));
#else
  return __builtin_convertvector(load_as<Bytes>(from), Halves);
#endif
}

// Moves the bits to their places in an fp16, as to_float does.
PDSPEC_INLINE Vec load(const F8* from) { return from_f16(load_bytes(from) << 7 & 0xbf80) * 256.f; }

PDSPEC_INLINE Vec load(const int8_t* from) {
#if defined(PDSPEC_avx512)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_as<__m128i>(from)));
#elif defined(PDSPEC_avx2)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from))));
#else
  return __builtin_convertvector(load_as<Bytes>(from), Vec);
#endif
}

// a * b + c. The build forbids the compiler to fuse on its own, so every path rounds alike.
PDSPEC_INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(PDSPEC_avx512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(PDSPEC_avx2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(PDSPEC_neon)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Reads or writes only the first `count` lanes, where that is fewer than all.
template <class T>
PDSPEC_INLINE Vec load(const T* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? to_float(from[i]) : fill;
  return load(lanes);
}

PDSPEC_INLINE void store(float* to, Vec v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

PDSPEC_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
PDSPEC_INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
PDSPEC_INLINE Vec magnitude(Vec x) { return Vec(Words(x) & 0x7fffffffu); }

// To the nearest integer, with ties to even. For magnitudes under 2^22.
PDSPEC_INLINE Vec nearest(Vec x) { return x + 0x1.8p23f - 0x1.8p23f; }

PDSPEC_INLINE float sum_lanes(Vec v) {
  float sum = v[0];
  for (int i = 1; i < kLanes; ++i) sum += v[i];
  return sum;
}

PDSPEC_INLINE float max_lanes(Vec v) {
  float best = v[0];
  for (int i = 1; i < kLanes; ++i) best = v[i] > best ? v[i] : best;
  return best;
}

// The largest of `count` values, a multiple of the lanes.
inline float max_of(const float* values, int64_t count) {
  Vec best = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) best = larger(load(values + i), best);
  return max_lanes(best);
}

// Within an ulp or two. Flushes to zero well above the subnormals, which are slow to multiply.
PDSPEC_INLINE Vec exp(Vec x) {
  const Vec clamped = x > 80.f ? splat(80.f) : larger(x, splat(-70.f));
  const Vec shifted = mul_add(clamped, splat(1.44269504f), splat(0x1.8p23f));  // rounds into the low mantissa bits
  const Vec n = shifted - 0x1.8p23f;
  const Vec r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), clamped));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Vec p = splat(1.f / 5040);
  for (float term : kTaylor) p = mul_add(p, r, splat(term));
  return x < -70.f ? Vec{} : Vec(Words(p) + (Words(shifted) << 23));
}

PDSPEC_INLINE Vec logistic(Vec x) { return 1.f / (1.f + exp(-x)); }

// For positive, normal x: splits off the exponent and sums the series of 2 atanh((m - 1) / (m + 1)).
PDSPEC_INLINE Vec log(Vec x) {
  const Ints exponent = (Ints(x) - 0x3f3504f3) >> 23;  // leaves m in [sqrt(1/2), sqrt(2))
  const Vec m = Vec(Words(x) - (Words(exponent) << 23));
  const Vec s = (m - 1.f) / (m + 1.f);
  const Vec s2 = s * s;
  constexpr float kSeries[] = {2.f / 7, 2.f / 5, 2.f / 3, 2.f};
  Vec p = splat(2.f / 9);
  for (float term : kSeries) p = mul_add(p, s2, splat(term));
  return mul_add(__builtin_convertvector(exponent, Vec), splat(0.693147181f), p * s);
}

template <int... I>
struct LaneList {};
template <int N, int... I>
struct AllLanes : AllLanes<N - 1, N - 1, I...> {};
template <int... I>
struct AllLanes<0, I...> : LaneList<I...> {};

// Lanes of `a` are numbered from 0, and those of `b` from kLanes.
template <int... Picked>
PDSPEC_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Picked...);
#else
  return __builtin_shuffle(a, b, Ints{Picked...});
#endif
}

template <int Size, int Odd, int... I>
PDSPEC_INLINE Vec weave(Vec a, Vec b, LaneList<I...>) {
  return shuffle<(I + Odd * Size + (I & Size ? kLanes - Size : 0))...>(a, b);
}

template <int First, int... I>
PDSPEC_INLINE Vec alternate(Vec a, Vec b, LaneList<I...>) {
  return shuffle<(First + I / 2 + I % 2 * kLanes)...>(a, b);
}

// The two become one run that takes a lane of each in turn.
PDSPEC_INLINE void interleave(Vec& a, Vec& b) {
  const Vec first = alternate<0>(a, b, AllLanes<kLanes>{});
  b = alternate<kLanes / 2>(a, b, AllLanes<kLanes>{});
  a = first;
}

// Combines all the lanes, by halves, and leaves the result in each.
template <int Size = kLanes / 2, class Combine>
PDSPEC_INLINE Vec across_lanes(Vec v, Combine combine) {
  v = combine(weave<Size, 0>(v, v, AllLanes<kLanes>{}), weave<Size, 1>(v, v, AllLanes<kLanes>{}));
  if constexpr (Size > 1) return across_lanes<Size / 2>(v, combine);
  return v;
}

// Of kLanes rows. It swaps the off-diagonal blocks of each size in turn.
template <int Size = kLanes / 2>
PDSPEC_INLINE void transpose(Vec* rows) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Size) continue;
    const Vec a = rows[i];
    const Vec b = rows[i | Size];
    rows[i] = weave<Size, 0>(a, b, AllLanes<kLanes>{});
    rows[i | Size] = weave<Size, 1>(a, b, AllLanes<kLanes>{});
  }
  if constexpr (Size > 1) transpose<Size / 2>(rows);
}

}  // namespace
}  // namespace pdspec
