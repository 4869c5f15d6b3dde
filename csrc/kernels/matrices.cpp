// The operations on packed matrices.
#include <cstring>
#include <stdexcept>

#include "cpu.h"
#include "product.h"

namespace pdspec {
namespace {

constexpr int64_t kInputsPerPackBlock = 256;  // so that the part of a panel being written stays in the L1 cache

// The weights that one column of a panel is packed from. Null for a column past the last output.
template <class T>
const T* source_of(const Pack& op, const PanelLayout& layout, int64_t panel, int64_t column) {
  const bool gated = op.weight.gated();
  const int64_t output = gated ? panel * layout.lanes + column % layout.lanes : panel * layout.width + column;
  if (output >= op.weight.outputs) return nullptr;
  const bool is_up = gated && column >= layout.lanes;
  return static_cast<const T*>(is_up ? op.up : op.matrix) + output * op.weight.inputs;
}

// Turns the values of one output's codes into its weights.
void apply_scales(const Packed& weight, const PanelLayout& layout, int64_t panel, int64_t column, float* values) {
  const Quantization& quant = weight.quant;
  const float row_scale = quant.row_scales ? quant.row_scales[panel * layout.width + column] : 1.f;
  with_type(quant.scale_dtype, [&](auto type) {
    for (int64_t group = 0; group < layout.groups; ++group) {
      const int64_t at = (panel * layout.groups + group) * layout.width + column;
      const float scale = to_float(static_cast<const decltype(type)*>(quant.scales)[at]);
      const float zero = quant.zeros ? quant.zeros[at] : 0;
      const int64_t end = least(weight.inputs, (group + 1) * quant.group_size);
      for (int64_t k = group * quant.group_size; k < end; ++k) values[k] = (values[k] - zero) * scale * row_scale;
    }
  });
}

// The values of one output's codes.
void read_words(const Packed& weight, const PanelLayout& layout, int64_t panel, int64_t column, float* values) {
  const Codes codes = weight.quant.codes;
  const uint32_t mask = codes == Codes::int8 ? 255 : 15;
  for (int64_t row = 0, k = 0; k < weight.inputs; ++row) {
    const uint32_t word = static_cast<const uint32_t*>(weight.data)[layout.row(panel, row) + column];
    for (int i = 0; i < layout.inputs_per_row && k < weight.inputs; ++i, ++k) {
      const int code = word >> shift_of(i) & mask;
      const int level = codes == Codes::fp4 ? kFp4Levels[code] : code;
      values[k] = float(level - middle_level(codes)) * value_of_level(codes);
    }
  }
}

}  // namespace

int64_t Cpu::stream_bytes(const Packed& weight) const { return layout_of(weight, isa_).stream_bytes(); }

void Cpu::pack(const Pack& op) {
  const Packed& weight = op.weight;
  const PanelLayout layout = layout_of(weight, isa_);
  if (layout.words) return pack_words(op);
  const int64_t inputs = weight.inputs;
  const int64_t padded = round_up(inputs, layout.inputs_per_row);
  with_type(weight.dtype, [&](auto type) {
    using T = decltype(type);
    // An element's place is that of its column plus that of its input, so the second is worked out once.
    std::vector<int64_t> input_places(padded);
    for (int64_t k = 0; k < padded; ++k) input_places[k] = layout.element<T>(0, k, 0);
    const int64_t* places = input_places.data();

    pool_.run(layout.panels, [&](int64_t panel) {
      for (int64_t first = 0; first < padded; first += kInputsPerPackBlock) {
        const int64_t end = least(padded, first + kInputsPerPackBlock);
        for (int64_t column = 0; column < layout.width; ++column) {
          const T* from = source_of<T>(op, layout, panel, column);
          T* to = static_cast<T*>(weight.data) + layout.element<T>(panel, 0, column);
          const int64_t first_padding = from ? least(end, inputs) : first;
          for (int64_t k = first; k < first_padding; ++k) to[places[k]] = from[k];
          for (int64_t k = first_padding; k < end; ++k) to[places[k]] = T{};
        }
      }
    });
  });
}

// Padding may hold any code, since it meets only zeros.
void Cpu::pack_words(const Pack& op) {
  const PanelLayout layout = layout_of(op.weight, isa_);
  const int64_t per_word = layout.inputs_per_row;
  pool_.run(layout.panels, [&](int64_t panel) {
    std::vector<uint32_t> quads(layout.depth * per_word / 4);  // one output's codes, padded
    for (int64_t column = 0; column < layout.width; ++column) {
      if (const uint8_t* from = source_of<uint8_t>(op, layout, panel, column))
        std::memcpy(quads.data(), from, op.weight.inputs);
      uint32_t* to = static_cast<uint32_t*>(op.weight.data) + column;
      for (int64_t row = 0; row < layout.depth; ++row)
        to[layout.row(panel, row)] = per_word == 4 ? quads[row] : quads[2 * row] | quads[2 * row + 1] << 4;
    }
  });
}

void Cpu::search_scales(const ScaleSearch& op) {
  if (op.group_size % kStep || op.group_size < kStep || op.group_size > kLargestSearchedGroup)
    throw std::invalid_argument("scales cannot be searched for groups of " + std::to_string(op.group_size));
  pool_.run(ceil_div(op.outputs, lanes()), [&](int64_t task) { isa_.search_scales(op, task * lanes()); });
}

void Cpu::run(const Embed& op, int64_t num_tokens) {
  const Packed& weight = op.weight;
  const PanelLayout layout = layout_of(weight, isa_);
  for_each_token(num_tokens, [&](int64_t token) {
    const int64_t panel = op.tokens[token] / layout.width;
    const int64_t column = op.tokens[token] % layout.width;
    float* out = op.out + token * weight.inputs;
    if (layout.words) {
      read_words(weight, layout, panel, column, out);
    } else {
      with_type(weight.dtype, [&](auto type) {
        using T = decltype(type);
        const T* from = static_cast<const T*>(weight.data);
        for (int64_t k = 0; k < weight.inputs; ++k) out[k] = to_float(from[layout.element<T>(panel, k, column)]);
      });
    }
    if (weight.quant.codes != Codes::none) apply_scales(weight, layout, panel, column, out);
  });
}

void Cpu::run(const Linear& op, int64_t num_tokens) {
  if (num_tokens == 0) return;
  Product product(isa_, op, num_tokens);
  if (!product.reads_in_place()) {
    product.prepare_in(scratch(product.floats()));
    pool_.run(product.tiles(), [&](int64_t tile) {
      product.prepare(tile, [&](int64_t token) { return op.x + token * op.weight.inputs; });
    });
  }
  pool_.run(product.tasks(), [&](int64_t task) { product.multiply(task); });
}

}  // namespace pdspec
