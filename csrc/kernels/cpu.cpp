#include "cpu.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "scalar.h"

namespace pdspec {
namespace isa {
extern const Isa avx512_bf16, avx512, avx2, neon, portable;
}

namespace {

constexpr int64_t kActivationBlockBytes = 256 << 10;  // rows that stay in L2 while the weights stream past
constexpr int64_t kWeightTaskBytes = 128 << 10;
constexpr int64_t kQueriesPerTask = 48;
constexpr int64_t kRowsPerTask = 8;

std::vector<const Isa*> supported() {
  std::vector<const Isa*> sets;
#if defined(PDSPEC_PORTABLE_ONLY)
#elif defined(__x86_64__)
#ifdef PDSPEC_HAS_BF16
  // AMD's cores multiply twice as many bf16 as float32 in a cycle. Intel's do not.
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) sets.push_back(&isa::avx512_bf16);
#endif
  if (__builtin_cpu_supports("avx512f")) sets.push_back(&isa::avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&isa::avx2);
#elif defined(__aarch64__)
  sets.push_back(&isa::neon);
#endif
  sets.push_back(&isa::portable);
  return sets;
}

const Isa& find_isa(const std::string& name) {
  for (const Isa* set : supported())
    if (name == set->name) return *set;
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

// This thread's scratch floats, aligned to a cache line.
float* scratch(int64_t count) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  if (int64_t(lines.size()) * 16 < count) lines.resize(count / 8 + 1);
  return lines.data()->values;
}

PanelLayout layout_of(const Packed& weight, const Isa& isa) { return {weight, isa.lanes, isa.pair_up != nullptr}; }

}  // namespace

std::vector<std::string> Cpu::instruction_sets() {
  std::vector<std::string> names;
  for (const Isa* set : supported()) names.push_back(set->name);
  return names;
}

Cpu::Cpu(const std::string& instruction_set, int threads) : isa_(find_isa(instruction_set)), pool_(threads) {}

int64_t Cpu::packed_size(const Packed& weight) const { return layout_of(weight, isa_).elements(); }

template <class Body>
void Cpu::for_each_row(int64_t rows, Body body) {
  pool_.run(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    for (int64_t row = task * kRowsPerTask; row < least(rows, (task + 1) * kRowsPerTask); ++row) body(row);
  });
}

void Cpu::pack(const Pack& op) {
  const Packed& weight = op.weight;
  const PanelLayout layout = layout_of(weight, isa_);
  const int64_t inputs = weight.inputs, padded = round_up(inputs, 1 + layout.paired);
  with_type(weight.dtype, [&](auto type) {
    using T = decltype(type);
    pool_.run(layout.panels, [&](int64_t panel) {
      for (int64_t column = 0; column < layout.width; ++column) {
        const int64_t output = weight.gated ? panel * lanes() + column % lanes() : panel * layout.width + column;
        const T* from = static_cast<const T*>(weight.gated && column >= lanes() ? op.up : op.matrix);
        T* to = static_cast<T*>(weight.data);
        for (int64_t k = 0; k < padded; ++k)
          to[layout.element<T>(panel, k, column)] =
              output < weight.outputs && k < inputs ? from[output * inputs + k] : T{};
      }
    });
  });
}

void Cpu::run(const Embed& op, int64_t rows) {
  const PanelLayout layout = layout_of(op.weight, isa_);
  with_type(op.weight.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_row(rows, [&](int64_t row) {
      const int64_t panel = op.tokens[row] / layout.width, column = op.tokens[row] % layout.width;
      const T* from = static_cast<const T*>(op.weight.data);
      float* out = op.out + row * op.weight.inputs;
      for (int64_t k = 0; k < op.weight.inputs; ++k) out[k] = to_float(from[layout.element<T>(panel, k, column)]);
    });
  });
}

void Cpu::run(Linear op, int64_t rows) {
  const PanelLayout layout = layout_of(op.weight, isa_);
  const int64_t inputs = op.weight.inputs, total = layout.panels;
  if (layout.paired) {
    float* pairs = scratch(rows * layout.depth);
    for_each_row(rows, [&](int64_t row) { isa_.pair_up(op.x + row * inputs, inputs, pairs + row * layout.depth); });
    op.x = pairs;
  }
  const int64_t block = std::clamp<int64_t>(kActivationBlockBytes / (4 * layout.depth) / 24, 1, 4) * 24;
  const int64_t run = ceil_div(kWeightTaskBytes, 4 * lanes() * inputs), runs = ceil_div(total, run);
  pool_.run(ceil_div(rows, block) * runs, [&](int64_t task) {
    const int64_t row = task / runs * block, panel = task % runs * run;
    isa_.linear(op, {row, least(rows, row + block)}, {panel, least(total, panel + run)});
  });
}

void Cpu::run(const Norm& op, int64_t rows) {
  for_each_row(rows, [&](int64_t row) { isa_.norm(op, row); });
}

void Cpu::run(const Place& op, int64_t rows) {
  for_each_row(rows, [&](int64_t row) {
    const float* x = op.x + row * op.width;
    float* out = op.out + row * op.out_width;
    for (int64_t i = 0; i < op.width; ++i) out[i] = op.add ? out[i] + x[i] : x[i];
  });
}

void Cpu::run(const Rope& op, int64_t rows) {
  for_each_row(rows, [&](int64_t row) { isa_.rope(op, row); });
}

void Cpu::run(const Attention& op, int64_t rows) {
  struct Block {
    Range rows;
    int64_t span;
  };
  const int64_t heads = op.kv.heads, group = op.q_heads / heads, most_rows = ceil_div(kQueriesPerTask, group);
  std::vector<Block> blocks;
  for (int64_t row = 0; row < rows; ++row) {
    if (row == 0 || op.seats[row] != op.seats[row - 1] || row - blocks.back().rows.begin == most_rows)
      blocks.push_back({{row, row}, 0});
    const int64_t span = op.prefixes[row] + (op.masks[row] ? 64 - __builtin_clzll(op.masks[row]) : 0);
    blocks.back().rows.end = row + 1;
    blocks.back().span = most(blocks.back().span, span);
  }
  const int64_t count = int64_t(blocks.size()), dim = round_up(op.kv.head_dim, kWidestPanel);
  pool_.run(count * heads, [&](int64_t task) {
    const Block& block = blocks[task % count];
    const int64_t queries = (block.rows.end - block.rows.begin) * group;
    float* space = scratch(dim * kWidestPanel + queries * (2 * dim + round_up(block.span, kWidestPanel) + 1));
    isa_.attend(op, block.rows, task / count, block.span, space);
  });
}

void Cpu::run(const Sample& op, int64_t rows) {
  pool_.run(rows, [&](int64_t row) { isa_.sample(op, row, scratch(2 * round_up(op.vocab, kWidestPanel))); });
}

void Cpu::run(const CopySlots& op, int64_t rows) {
  const auto address = [&](int64_t slot) {
    return op.pool + slot / op.page_size * op.page_bytes + slot % op.page_size * op.slot_bytes;
  };
  const int64_t plane_bytes = op.page_size * op.slot_bytes;
  for (int64_t row = 0; row < rows; ++row) {
    char *from = address(op.from[row]), *to = address(op.to[row]);
    for (int64_t plane = 0; from != to && plane < op.planes; ++plane)
      std::memcpy(to + plane * plane_bytes, from + plane * plane_bytes, op.slot_bytes);
  }
}

}  // namespace pdspec
