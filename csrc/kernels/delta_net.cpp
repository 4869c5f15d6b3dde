// Shares gated delta nets out among threads. A task is one request's tokens on one key head.
#include "cpu.h"
#include "scratch.h"

namespace pdspec {

void Cpu::run(const DeltaNet& op, int64_t num_tokens) {
  std::vector<Range> runs;
  for (int64_t token = 0; token < num_tokens; ++token) {
    if (token == 0 || op.req_indices[token] != op.req_indices[token - 1]) runs.push_back({token, token});
    ++runs.back().end;
  }
  // By head first, so that each thread's share has a part of every long run.
  const int64_t count = int64_t(runs.size());
  pool_.run(count * op.cache.shape.key_heads, [&](int64_t task) {
    isa_.delta_net(op, runs[task % count], task / count, scratch(op.cache.shape.scratch_floats()));
  });
}

void Cpu::run(const CommitStates& op, int64_t requests) {
  const StateShape& shape = op.cache.shape;
  std::vector<int64_t> waiting;
  for (int64_t request = 0; request < requests; ++request) {
    const int64_t req_index = op.req_indices[request];
    const bool has_state = op.cache.pages[req_index * op.cache.pages_each];
    if (has_state && (op.num_draft_tokens[request] || op.cache.tentative[req_index])) waiting.push_back(request);
  }
  const int64_t count = int64_t(waiting.size());
  pool_.run(count * op.layers * shape.key_heads, [&](int64_t task) {
    const int64_t layer = task / count % op.layers;
    const int64_t head = task / count / op.layers;
    isa_.commit_state(op, waiting[task % count], layer, head, scratch(shape.scratch_floats()));
  });
}

void Cpu::run(const SigmoidGate& op, int64_t num_tokens) {
  for_each_token(num_tokens, [&](int64_t token) { isa_.sigmoid_gate(op, token); });
}

}  // namespace pdspec
