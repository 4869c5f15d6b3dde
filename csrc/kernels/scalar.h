// Element types and small helpers.
//
// This header and those under isa/ keep everything in an unnamed namespace and use no standard templates. They are
// compiled under several -m flags, and the linker would otherwise be free to keep the AVX-512 copy of a function.
#pragma once

#include "args.h"

#define PDSPEC_INLINE inline __attribute__((always_inline))

namespace pdspec {
namespace {

template <class To, class From>
PDSPEC_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Bf16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};
struct F8 {  // e4m3
  uint8_t bits;
};
struct Bf16Pair {
  Bf16 first, second;
};

template <class T>
constexpr bool kBf16 = false;
template <>
[[maybe_unused]] constexpr bool kBf16<Bf16> = true;
template <class T>
constexpr bool kInterleaved = kBf16<T>;
template <class T>
constexpr bool kPair = false;
template <>
[[maybe_unused]] constexpr bool kPair<Bf16Pair> = true;

PDSPEC_INLINE float to_float(float x) { return x; }
PDSPEC_INLINE float to_float(Bf16 x) { return bits_as<float>(uint32_t{x.bits} << 16); }
PDSPEC_INLINE float to_float(F16 x) {
  const uint32_t magnitude = uint32_t(x.bits & 0x7fff) << 13;
  const uint32_t sign = uint32_t(x.bits & 0x8000) << 16;
  if (magnitude >= 0x0f800000) return bits_as<float>(sign | magnitude | 0x7f800000);
  return bits_as<float>(sign | bits_as<uint32_t>(bits_as<float>(magnitude) * 0x1p112f));
}
// Its bits, moved up, are an fp16 of a 256th of its value. That holds for subnormals too.
PDSPEC_INLINE float to_float(F8 x) {
  return to_float(F16{uint16_t((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)}) * 256.f;
}

// Rounds to nearest, ties to even.
PDSPEC_INLINE void assign(float& to, float x) { to = x; }
PDSPEC_INLINE void assign(Bf16& to, float x) {
  const uint32_t bits = bits_as<uint32_t>(x);
  to.bits = uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
// Saturates: an infinite value would turn attention's zero weight for a hidden slot into NaN.
PDSPEC_INLINE void assign(F16& to, float x) {
  const uint32_t sign = bits_as<uint32_t>(x) >> 16 & 0x8000;
  const float size = __builtin_fabsf(x) < 65504.f ? __builtin_fabsf(x) : 65504.f;
  const uint32_t bits = bits_as<uint32_t>(size);
  const uint32_t subnormal = bits_as<uint32_t>(size + 0.5f) - bits_as<uint32_t>(0.5f);  // 0.5 has an ulp of 2^-24
  const uint32_t normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  to.bits = uint16_t(sign | (size < 0x1p-14f ? subnormal : normal));
}
// Saturates too.
PDSPEC_INLINE void assign(F8& to, float x) {
  const uint32_t sign = bits_as<uint32_t>(x) >> 24 & 0x80;
  const float size = __builtin_fabsf(x) < 448.f ? __builtin_fabsf(x) : 448.f;
  const uint32_t bits = bits_as<uint32_t>(size);
  const uint32_t subnormal = bits_as<uint32_t>(size + 0x1p14f) - bits_as<uint32_t>(0x1p14f);  // whose ulp is 2^-9
  const uint32_t normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  to.bits = uint8_t(sign | (size < 0x1p-6f ? subnormal : normal));
}

// Calls `body` with a value of the element type that `dtype` names.
template <class Body>
PDSPEC_INLINE void with_type(DType dtype, Body body) {
  if (dtype == DType::bf16) return body(Bf16{});
  if (dtype == DType::f16) return body(F16{});
  if (dtype == DType::f8) return body(F8{});
  return body(float{});
}

// The key of one slot in a page. Its value lies page_size * head_dim elements further on.
template <class T>
PDSPEC_INLINE T* key_at(const LayerKv& kv, int64_t page, int64_t head, int64_t offset) {
  return static_cast<T*>(kv.data) + page * kv.page_stride + head * kv.head_stride + offset * kv.head_dim;
}

}  // namespace
}  // namespace pdspec
