// Rounds activations to int8, with a scale for each block of each token.
#pragma once

#include "dots.h"

namespace pdspec {
namespace {

// The largest that divides the weights' groups, and that the instruction set can sum at once.
inline int64_t block_size(const Quantization& quant) {
  int64_t size = 0;
  with_codes(quant.codes, [&](auto codes) { size = Dot<decltype(codes)::value>::kMostInputs; });
  while (quant.group_size % size) size /= 2;
  return size;
}

PDSPEC_INLINE void store_bytes(int8_t* to, Vec integers) {
  const Ints wide = __builtin_convertvector(integers, Ints);
#if defined(PDSPEC_avx2)
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(wide)), _mm256_extracti128_si256(__m256i(wide), 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(halves, halves));
#else
  const Bytes bytes = __builtin_convertvector(wide, Bytes);
  __builtin_memcpy(to, &bytes, sizeof bytes);
#endif
}

// What must have a code of at most 127, for each pair's codes to add up to at most 128. Rounding can add 1 to a sum, so
// before it the sum stays just under 128.
PDSPEC_INLINE Vec pair_bounds(Vec x) {
  typedef uint64_t Pairs __attribute__((vector_size(sizeof(Vec))));
  const Vec neighbours = Vec(Pairs(x) << 32 | Pairs(x) >> 32);
  return magnitude(x + neighbours) * (127 / 127.9999f);
}

// One token's block, of which `count` values exist. Its steps are written `step_stride` apart.
template <Codes C, int Size>
PDSPEC_INLINE BlockScale round_block(const float* x, int64_t count, int8_t* codes, int64_t step_stride) {
  Vec values[Size / kLanes];
  Vec largest = splat(1e-30f);
  for (int i = 0; i < Size / kLanes; ++i) {
    values[i] = load(x + i * kLanes, count - i * kLanes);
    largest = larger(magnitude(values[i]), largest);
    if constexpr (kBoundsPairs<C>) largest = larger(pair_bounds(values[i]), largest);
  }
  largest = across_lanes(largest, larger);
  const Vec inverse = splat(127.f / largest[0]);
  Vec sums{};
  for (int i = 0; i < Size / kLanes; ++i) {
    const Vec rounded = nearest(values[i] * inverse);
    store_bytes(codes + i * kLanes / kStep * step_stride + i * kLanes % kStep, rounded);
    sums += rounded;
  }
  const float sum = across_lanes(sums, [](Vec a, Vec b) { return a + b; })[0];
  // A value that is not finite has no code. It makes the sum NaN, and so the scale.
  if (sum != sum) return {sum, 0, 0};
  const float scale = largest[0] * (1.f / 127);
  return {scale, -Dot<C>::kOffset * int32_t(sum), sum * scale};
}

// `x` is the vector of one token of a tile.
template <Codes C, int Size = Dot<C>::kMostInputs>
void round_token(int64_t inputs, const float* x, const IntegerActivations& out, Range tile, int64_t token) {
  if constexpr (Size > kStep)
    if (out.block_size < Size) return round_token<C, Size / 2>(inputs, x, out, tile, token);

  const int64_t rows = tile.size();
  const int64_t row = token - tile.begin;
  int8_t* codes = out.codes + tile.begin * out.blocks * Size;
  BlockScale* scales = out.scales + tile.begin * out.blocks;
  for (int64_t block = 0, blocks = out.blocks; block < blocks; ++block) {
    int8_t* own_codes = codes + block * rows * Size + row * kStep;
    BlockScale scale = round_block<C, Size>(x + block * Size, inputs - block * Size, own_codes, rows * kStep);
    scale.scale *= value_of_level(C);
    scales[block * rows + row] = scale;
  }
}

inline void round_activations(const Packed& weight, const float* x, const IntegerActivations& out, Range tile,
                              int64_t token) {
  with_codes(weight.quant.codes,
             [&](auto codes) { round_token<decltype(codes)::value>(weight.inputs, x, out, tile, token); });
}

}  // namespace
}  // namespace pdspec
