// Where a packed matrix keeps each weight.
#pragma once

#include "scalar.h"

namespace pdspec {
namespace {

constexpr int kTurn = 2;  // neighbouring panel rows in one stream
constexpr int kRound = kStreams * kTurn;

// How far ahead to fetch in each stream. The more arithmetic a weight has, the less far a core looks ahead by itself.
constexpr int64_t prefetch_bytes(int64_t num_tokens) { return num_tokens == 1 ? 768 : 1536; }

constexpr int64_t kStep = 16;          // inputs: the least that integer products take at once
constexpr int64_t kLargestBlock = 64;  // of int8 activations

constexpr int64_t bytes_of(DType dtype) { return dtype == DType::f32 ? 4 : dtype == DType::f8 ? 1 : 2; }
constexpr bool in_words(Codes codes) { return codes == Codes::int4 || codes == Codes::int8 || codes == Codes::fp4; }
constexpr int inputs_per_word(Codes codes) { return codes == Codes::int8 ? 4 : 8; }

// Byte j of a word holds input j. With four-bit codes, its high nibble holds input j + 4.
constexpr int shift_of(int input) { return input % 4 * 8 + input / 4 * 4; }

// A code stands for a level: an unsigned integer, whose value is its distance from the middle level.
// An integer code is its own level. FP4's values are doubled, so that they are integers too.
constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
constexpr int middle_level(Codes codes) { return codes == Codes::int4 ? 8 : codes == Codes::int8 ? 128 : 12; }
constexpr float value_of_level(Codes codes) { return codes == Codes::fp4 ? 0.5f : 1.f; }

struct PanelLayout {
  bool words, paired;
  int64_t inputs_per_row;  // of a panel
  int64_t lanes, width, panels, depth;
  int64_t unit_bytes;                   // of an element, a pair or a word
  int64_t panel_stride, stream_stride;  // in those units
  int64_t groups;                       // of a quantised matrix

  PDSPEC_INLINE PanelLayout(const Packed& weight, int64_t lanes, bool multiplies_pairs)
      : words(in_words(weight.quant.codes)),
        paired(!words && multiplies_pairs && weight.dtype == DType::bf16),
        inputs_per_row(words    ? inputs_per_word(weight.quant.codes)
                       : paired ? 2
                                : 1),
        lanes(lanes),
        width(2 * lanes),
        panels(ceil_div(weight.outputs, weight.gated() ? lanes : width)),
        depth(ceil_div(words ? round_up(weight.inputs, kLargestBlock) : weight.inputs, inputs_per_row)),
        unit_bytes(words || paired ? 4 : bytes_of(weight.dtype)),
        panel_stride(ceil_div(depth, kRound) * kTurn * width),
        stream_stride(weight.stream_distance / unit_bytes),
        groups(weight.quant.group_size ? ceil_div(weight.inputs, weight.quant.group_size) : 0) {}

  PDSPEC_INLINE int64_t stream_bytes() const { return panels * panel_stride * unit_bytes; }

  template <class T>
  PDSPEC_INLINE int64_t element(int64_t panel, int64_t input, int64_t column) const {
    if (paired) return 2 * (row(panel, input / 2) + column) + input % 2;
    return row(panel, input) + (kInterleaved<T> ? column % lanes * 2 + column / lanes : column);
  }

  PDSPEC_INLINE int64_t row(int64_t panel, int64_t i) const {
    const int64_t stream = i / kTurn % kStreams;
    const int64_t row_in_stream = i / kRound * kTurn + i % kTurn;
    return stream * stream_stride + panel * panel_stride + row_in_stream * width;
  }
};

}  // namespace
}  // namespace pdspec
