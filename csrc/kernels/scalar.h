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

// Calls `body` with a value of the element type that `dtype` names.
template <class Body>
PDSPEC_INLINE void with_type(DType dtype, Body body) {
  if (dtype == DType::bf16) return body(Bf16{});
  if (dtype == DType::f16) return body(F16{});
  return body(float{});
}

// Pairs of panel rows are dealt in turn to four streams, each of which runs on through all the panels. A product so
// reads four long sequences side by side, which a core's prefetchers fetch about a third faster than one.
constexpr int kStreams = 4;
constexpr int kTurn = 2;
constexpr int kRound = kStreams * kTurn;

struct PanelLayout {
  bool paired;
  int64_t inputs_per_row;  // of a panel
  int64_t lanes, width, panels, depth;
  int64_t panel_stride, stream_stride;  // in elements, or in pairs

  PDSPEC_INLINE PanelLayout(const Packed& weight, int64_t lanes, bool multiplies_pairs)
      : paired(multiplies_pairs && weight.dtype == DType::bf16),
        inputs_per_row(paired ? 2 : 1),
        lanes(lanes),
        width(2 * lanes),
        panels(ceil_div(weight.outputs, weight.gated() ? lanes : width)),
        depth(ceil_div(weight.inputs, inputs_per_row)),
        panel_stride(ceil_div(depth, kRound) * kTurn * width),
        stream_stride(round_up(panels * panel_stride, 2048) + 544) {}  // skewed, to use different cache sets

  PDSPEC_INLINE int64_t elements() const { return kStreams * stream_stride * inputs_per_row; }

  template <class T>
  PDSPEC_INLINE int64_t element(int64_t panel, int64_t input, int64_t column) const {
    if (paired) return 2 * (row(panel, input / 2) + column) + input % 2;
    return row(panel, input) + (kInterleaved<T> ? column % lanes * 2 + column / lanes : column);
  }

 private:
  PDSPEC_INLINE int64_t row(int64_t panel, int64_t i) const {
    const int64_t stream = i / kTurn % kStreams;
    const int64_t row_in_stream = i / kRound * kTurn + i % kTurn;
    return stream * stream_stride + panel * panel_stride + row_in_stream * width;
  }
};

// The key of one slot in a page. Its value lies page_size * head_dim elements further on.
template <class T>
PDSPEC_INLINE T* key_at(const LayerKv& kv, int64_t page, int64_t head, int64_t offset) {
  return static_cast<T*>(kv.data) + page * kv.page_stride + head * kv.head_stride + offset * kv.head_dim;
}

}  // namespace
}  // namespace pdspec
