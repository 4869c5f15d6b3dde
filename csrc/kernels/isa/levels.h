// Reads a quantised panel: its scales, its zeros and the levels of its codes.
#pragma once

#include "../panels.h"
#include "simd.h"

namespace pdspec {
namespace {

template <Codes C>
struct CodesOf {
  static constexpr Codes value = C;
};

// Calls `body` with `codes` as a constant. They must be in words.
template <class Body>
PDSPEC_INLINE void with_codes(Codes codes, Body body) {
  if (codes == Codes::int4) return body(CodesOf<Codes::int4>{});
  if (codes == Codes::int8) return body(CodesOf<Codes::int8>{});
  return body(CodesOf<Codes::fp4>{});
}

// One number for each output of a panel.
struct PanelRow {
  Vec halves[2];

  PDSPEC_INLINE Vec operator[](int64_t half) const { return halves[half]; }
};

constexpr int64_t kRowsAhead = 8;

template <class T>
PDSPEC_INLINE PanelRow load_row(const void* rows, int64_t row) {
  const T* from = static_cast<const T*>(rows) + row * kPanel;
  __builtin_prefetch(from + kRowsAhead * kPanel, 0, 3);
  return {load(from), load(from + kLanes)};
}

// `group` counts on through all the panels.
PDSPEC_INLINE PanelRow load_scales(const Quantization& quant, int64_t group) {
  if (__builtin_expect(quant.scale_dtype == DType::bf16, 1)) return load_row<Bf16>(quant.scales, group);
  if (quant.scale_dtype == DType::f16) return load_row<F16>(quant.scales, group);
  if (quant.scale_dtype == DType::f8) return load_row<F8>(quant.scales, group);
  return load_row<float>(quant.scales, group);
}

PDSPEC_INLINE Words fp4_levels(Words nibbles) {
#if defined(PDSPEC_avx512)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_as<__m128i>(kFp4Levels)), __m512i(nibbles)));
#elif defined(PDSPEC_avx2)
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(kFp4Levels)), __m256i(nibbles)));
#elif defined(PDSPEC_neon)
  return Words(vqtbl1q_u8(vld1q_u8(kFp4Levels), uint8x16_t(nibbles)));
#else
  uint8_t bytes[sizeof nibbles];
  __builtin_memcpy(bytes, &nibbles, sizeof bytes);
  for (uint8_t& byte : bytes) byte = kFp4Levels[byte];
  return load_as<Words>(bytes);
#endif
}

// The levels of four neighbouring inputs in each lane, a byte each. A word of four-bit codes has two such quads.
template <Codes C>
PDSPEC_INLINE Words levels_of(Words words, int quad) {
  if constexpr (C == Codes::int8) return words;
  const Words nibbles = words >> 4 * quad & 0x0f0f0f0fu;
  return C == Codes::fp4 ? fp4_levels(nibbles) : nibbles;
}

// weights[kStep, kPanel], from `first_input` on, without their outputs' scales.
template <Codes C>
void dequantize_step(const Packed& weight, const PanelLayout& layout, int64_t panel, int64_t first_input,
                     float* weights) {
  constexpr int kPerWord = inputs_per_word(C);
  const Quantization& quant = weight.quant;
  const int64_t group = panel * layout.groups + first_input / quant.group_size;
  const PanelRow scales = load_scales(quant, group);
  const PanelRow zeros = quant.zeros ? load_row<int8_t>(quant.zeros, group) : PanelRow{};
  for (int input = 0; input < kStep; input += 4) {
    const uint32_t* row =
        static_cast<const uint32_t*>(weight.data) + layout.row(panel, (first_input + input) / kPerWord);
    for (int half = 0; half < 2; ++half) {
      const Words levels = levels_of<C>(load_as<Words>(row + half * kLanes), input % kPerWord / 4);
      for (int i = 0; i < 4; ++i) {
        const Ints level = Ints(levels >> 8 * i & 255u);
        const Vec value = __builtin_convertvector(level - middle_level(C), Vec) * value_of_level(C);
        store(weights + (input + i) * kPanel + half * kLanes, (value - zeros[half]) * scales[half]);
      }
    }
  }
}

}  // namespace
}  // namespace pdspec
