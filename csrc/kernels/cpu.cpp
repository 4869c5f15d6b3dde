#include "cpu.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "attention_tasks.h"
#include "scalar.h"

namespace pdspec {
namespace isa {
extern const Isa avx512_bf16, avx512, avx2, neon, portable;
}

namespace {

constexpr int64_t kActivationBlockBytes = 256 << 10;  // rows that stay in L2 while the weights stream past
constexpr int64_t kWeightTaskBytes = 128 << 10;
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

// Floats that are aligned to a cache line, and kept from one call to the next.
class Buffer {
 public:
  float* at_least(int64_t count) {
    const size_t needed = count / 16 + 1;
    if (lines_.size() < needed) lines_.resize(needed + needed / 4);
    return lines_.data()->values;
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

// This thread's scratch floats.
float* scratch(int64_t count) {
  thread_local Buffer buffer;
  return buffer.at_least(count);
}

// Lays Partial records out one after another, each on cache lines of its own.
struct PartialLayout {
  int64_t queries, stride, floats;

  PartialLayout(int64_t queries, int64_t head_dim)
      : queries(queries), stride(round_up(head_dim, kWidestPanel)), floats(round_up(queries * (stride + 2), 16)) {}

  Partial at(float* space, int64_t index) const {
    float* out = space + index * floats;
    float* best = out + queries * stride;
    return {out, stride, best, best + queries};
  }
};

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

// A row's parts are merged one by one in rising order, whether one task computed them all or each had its own.
void Cpu::run(const Attention& op, int64_t rows) {
  const AttentionPlan plan = plan_attention(op, rows, pool_.size());
  const int64_t heads = op.kv.heads;
  const int64_t group = op.q_heads / heads;
  const int64_t dim = op.kv.head_dim;

  thread_local Buffer stored_buffer;  // the caller's, which all threads write to
  const PartialLayout stored_layout(plan.stored_queries, dim);
  float* stored_space = stored_buffer.at_least(heads * plan.stored * stored_layout.floats);
  const auto stored = [&](int64_t head, int64_t i) { return stored_layout.at(stored_space, head * plan.stored + i); };

  const int64_t tasks = int64_t(plan.tasks.size());
  pool_.run(tasks * heads, [&](int64_t number) {
    const AttentionTask& task = plan.tasks[number % tasks];
    const int64_t head = number / tasks;
    const int64_t queries = task.rows.size() * group;
    const PartialLayout layout(queries, dim);
    const int64_t work_floats = layout.stride * kWidestPanel + queries * (layout.stride + kSlotsPerPart);
    float* work = scratch(work_floats + 2 * layout.floats);
    if (task.split) return isa_.attend(op, task.rows, head, task.parts.begin, stored(head, task.stored), work);

    const Partial total = layout.at(work + work_floats, 0);
    const Partial next = layout.at(work + work_floats, 1);
    isa_.attend(op, task.rows, head, task.parts.begin, total, work);
    for (int64_t part = task.parts.begin + 1; part < task.parts.end; ++part) {
      isa_.attend(op, task.rows, head, part, next, work);
      isa_.merge(total, next, queries, dim);
    }
    isa_.normalize(op, task.rows, head, total);
  });

  if (plan.merges.empty()) return;
  pool_.run(int64_t(plan.merges.size()) * heads, [&](int64_t number) {
    const MergeTask& task = plan.merges[number / heads];
    const int64_t head = number % heads;
    const Partial total = stored(head, task.stored.begin);
    for (int64_t i = task.stored.begin + 1; i < task.stored.end; ++i)
      isa_.merge(total, stored(head, i), task.rows.size() * group, dim);
    isa_.normalize(op, task.rows, head, total);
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
