#include "cpu.h"

#include <cstring>
#include <stdexcept>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "attention_tasks.h"
#include "scratch.h"

namespace pdspec {
namespace isa {
extern const Isa avx512_bf16, avx512_vnni, avx512, avx2, neon_dot, neon, portable;
}

namespace {

[[maybe_unused]] bool has_dot_products() {
#if defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(HWCAP_ASIMDDP)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

std::vector<const Isa*> supported() {
  std::vector<const Isa*> sets;
#if defined(PDSPEC_PORTABLE_ONLY)
#elif defined(__x86_64__)
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
#ifdef PDSPEC_HAS_BF16
  // AMD's cores multiply twice as many bf16 as float32 in a cycle. Intel's do not.
  if (vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) sets.push_back(&isa::avx512_bf16);
#endif
  if (vnni) sets.push_back(&isa::avx512_vnni);
  if (avx512) sets.push_back(&isa::avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&isa::avx2);
#elif defined(__aarch64__)
  if (has_dot_products()) sets.push_back(&isa::neon_dot);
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

}  // namespace

std::vector<std::string> Cpu::instruction_sets() {
  std::vector<std::string> names;
  for (const Isa* set : supported()) names.push_back(set->name);
  return names;
}

Cpu::Cpu(const std::string& instruction_set, int threads) : isa_(find_isa(instruction_set)), pool_(threads) {}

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

void Cpu::run(const Gather& op, int64_t num_tokens) {
  for_each_token(num_tokens, [&](int64_t token) {
    const float* x = op.x + token * op.x_size;
    float* out = op.out + token * op.size;
    for (int64_t i = 0; i < op.size; ++i) out[i] = x[op.order[i]];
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
      isa_.merge(total, next, queries, op.kv.value_dim());
    }
    isa_.normalize(op, task.tokens, head, total);
  });

  if (shared.merges.empty()) return;
  pool_.run(int64_t(shared.merges.size()) * heads, [&](int64_t number) {
    const MergeTask& task = shared.merges[number / heads];
    const int64_t head = number % heads;
    const Partial total = stored(head, task.stored.begin);
    for (int64_t i = task.stored.begin + 1; i < task.stored.end; ++i)
      isa_.merge(total, stored(head, i), task.tokens.size() * group, op.kv.value_dim());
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
