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

constexpr int64_t kActivationBlockBytes = 256 << 10;  // activations that stay in L2 while the weights stream past
constexpr int64_t kWeightTaskBytes = 128 << 10;
constexpr int64_t kBlockStep = 24;  // tokens: a multiple of every instruction set's tile height
constexpr int64_t kTokensPerTask = 8;
constexpr int64_t kInputsPerPackBlock = 256;  // so that the part of a panel being written stays in the L1 cache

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
void Cpu::for_each_token(int64_t num_tokens, Body body) {
  pool_.run(ceil_div(num_tokens, kTokensPerTask), [&](int64_t task) {
    const int64_t first = task * kTokensPerTask;
    const int64_t end = least(num_tokens, first + kTokensPerTask);
    for (int64_t token = first; token < end; ++token) body(token);
  });
}

void Cpu::pack(const Pack& op) {
  const Packed& weight = op.weight;
  const PanelLayout layout = layout_of(weight, isa_);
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
          const int64_t output = weight.gated() ? panel * lanes() + column % lanes() : panel * layout.width + column;
          const bool is_up = weight.gated() && column >= lanes();
          const T* from = static_cast<const T*>(is_up ? op.up : op.matrix);
          T* to = static_cast<T*>(weight.data) + layout.element<T>(panel, 0, column);
          const int64_t first_padding = output < weight.outputs ? least(end, inputs) : first;
          for (int64_t k = first; k < first_padding; ++k) to[places[k]] = from[output * inputs + k];
          for (int64_t k = first_padding; k < end; ++k) to[places[k]] = T{};
        }
      }
    });
  });
}

void Cpu::run(const Embed& op, int64_t num_tokens) {
  const PanelLayout layout = layout_of(op.weight, isa_);
  with_type(op.weight.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_token(num_tokens, [&](int64_t token) {
      const int64_t panel = op.tokens[token] / layout.width;
      const int64_t column = op.tokens[token] % layout.width;
      const T* from = static_cast<const T*>(op.weight.data);
      float* out = op.out + token * op.weight.inputs;
      for (int64_t k = 0; k < op.weight.inputs; ++k) out[k] = to_float(from[layout.element<T>(panel, k, column)]);
    });
  });
}

void Cpu::run(Linear op, int64_t num_tokens) {
  const PanelLayout layout = layout_of(op.weight, isa_);
  const int64_t inputs = op.weight.inputs;
  if (layout.paired) {
    float* pairs = scratch(num_tokens * layout.depth);
    for_each_token(num_tokens,
                   [&](int64_t token) { isa_.pair_up(op.x + token * inputs, inputs, pairs + token * layout.depth); });
    op.x = pairs;
  }
  // A task multiplies one block of tokens by one run of panels.
  const int64_t tokens_in_cache = kActivationBlockBytes / (4 * layout.depth);
  const int64_t block_tokens = std::clamp<int64_t>(tokens_in_cache / kBlockStep, 1, 4) * kBlockStep;
  const int64_t run_panels = ceil_div(kWeightTaskBytes, 4 * lanes() * inputs);
  const int64_t runs = ceil_div(layout.panels, run_panels);
  pool_.run(ceil_div(num_tokens, block_tokens) * runs, [&](int64_t task) {
    const int64_t first_token = task / runs * block_tokens;
    const int64_t first_panel = task % runs * run_panels;
    const Range tokens{first_token, least(num_tokens, first_token + block_tokens)};
    const Range panels{first_panel, least(layout.panels, first_panel + run_panels)};
    isa_.linear(op, tokens, panels);
  });
}

void Cpu::run(const Norm& op, int64_t num_tokens) {
  for_each_token(num_tokens, [&](int64_t token) { isa_.norm(op, token); });
}

void Cpu::run(const Place& op, int64_t num_tokens) {
  for_each_token(num_tokens, [&](int64_t token) {
    const float* x = op.x + token * op.size;
    float* out = op.out + token * op.out_stride;
    for (int64_t i = 0; i < op.size; ++i) out[i] = op.add ? out[i] + x[i] : x[i];
  });
}

void Cpu::run(const Scale& op, int64_t num_tokens) {
  for_each_token(num_tokens, [&](int64_t token) {
    float* x = op.x + token * op.size;
    for (int64_t i = 0; i < op.size; ++i) x[i] *= op.factor;
  });
}

void Cpu::run(const Rope& op, int64_t num_tokens) {
  for_each_token(num_tokens, [&](int64_t token) { isa_.rope(op, token); });
}

// A token's parts are merged one by one in rising order, whether one task computed them all or each had its own.
void Cpu::run(const Attention& op, int64_t num_tokens) {
  const AttentionTasks shared = share_out_attention(op, num_tokens, pool_.size());
  const int64_t heads = op.kv.heads;
  const int64_t group = op.q_heads / heads;
  const int64_t dim = op.kv.head_dim;

  thread_local Buffer stored_buffer;  // the caller's, which all threads write to
  const PartialLayout stored_layout(shared.stored_queries, dim);
  float* stored_space = stored_buffer.at_least(heads * shared.stored * stored_layout.floats);
  const auto stored = [&](int64_t head, int64_t i) { return stored_layout.at(stored_space, head * shared.stored + i); };

  const int64_t tasks = int64_t(shared.tasks.size());
  pool_.run(tasks * heads, [&](int64_t number) {
    const AttentionTask& task = shared.tasks[number % tasks];
    const int64_t head = number / tasks;
    const int64_t queries = task.tokens.size() * group;
    const PartialLayout layout(queries, dim);
    const int64_t attend_floats = layout.stride * kWidestPanel + queries * (layout.stride + kSlotsPerPart);
    float* space = scratch(attend_floats + 2 * layout.floats);
    if (task.split) return isa_.attend(op, task.tokens, head, task.parts.begin, stored(head, task.stored), space);

    const Partial total = layout.at(space + attend_floats, 0);
    const Partial next = layout.at(space + attend_floats, 1);
    isa_.attend(op, task.tokens, head, task.parts.begin, total, space);
    for (int64_t part = task.parts.begin + 1; part < task.parts.end; ++part) {
      isa_.attend(op, task.tokens, head, part, next, space);
      isa_.merge(total, next, queries, dim);
    }
    isa_.normalize(op, task.tokens, head, total);
  });

  if (shared.merges.empty()) return;
  pool_.run(int64_t(shared.merges.size()) * heads, [&](int64_t number) {
    const MergeTask& task = shared.merges[number / heads];
    const int64_t head = number % heads;
    const Partial total = stored(head, task.stored.begin);
    for (int64_t i = task.stored.begin + 1; i < task.stored.end; ++i)
      isa_.merge(total, stored(head, i), task.tokens.size() * group, dim);
    isa_.normalize(op, task.tokens, head, total);
  });
}

void Cpu::run(const Sample& op, int64_t rows) {
  pool_.run(rows, [&](int64_t row) { isa_.sample(op, row, scratch(2 * round_up(op.vocab, kWidestPanel))); });
}

void Cpu::run(const CopySlots& op, int64_t copies) {
  const auto address = [&](int64_t slot) {
    return op.pool + slot / op.page_size * op.page_bytes + slot % op.page_size * op.slot_bytes;
  };
  const int64_t plane_bytes = op.page_size * op.slot_bytes;
  for (int64_t i = 0; i < copies; ++i) {
    const char* from = address(op.from[i]);
    char* to = address(op.to[i]);
    if (from == to) continue;
    for (int64_t plane = 0; plane < op.planes; ++plane)
      std::memcpy(to + plane * plane_bytes, from + plane * plane_bytes, op.slot_bytes);
  }
}

}  // namespace pdspec
