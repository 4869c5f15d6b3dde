// Shares attention out as tasks. That decides only which thread computes a part, so it cannot change a result.
#pragma once

#include <vector>

#include "parts.h"

namespace pdspec {
namespace {

constexpr int64_t kQueriesPerTask = 48;
constexpr int64_t kTasksPerThread = 4;  // enough for threads to finish at about the same time
constexpr int64_t kKeyReadCost = 16;    // reading and widening a key costs about as much as this many queries do

// Neighbouring tokens of one request, which read each key once between them.
struct TokenBlock {
  Range tokens;
  Range keys;  // from the oldest key of any token to the newest

  Range parts() const { return {keys.begin / kKeysPerPart, ceil_div(keys.end, kKeysPerPart)}; }
  int64_t cost(int64_t group) const { return keys.size() * (tokens.size() * group + kKeyReadCost); }
};

// One task for each KV head.
struct AttentionTask {
  Range tokens;
  Range parts;
  bool split;      // whether the tokens have other parts, in other tasks
  int64_t stored;  // if so, the number of this part's stored result
};

// The stored results of one split block, in the order of its parts.
struct MergeTask {
  Range tokens;
  Range stored;
};

struct AttentionTasks {
  std::vector<AttentionTask> tasks;
  std::vector<MergeTask> merges;
  int64_t stored = 0;          // how many results are stored for each KV head
  int64_t stored_queries = 0;  // the most queries in one of them
};

inline std::vector<TokenBlock> token_blocks(const Attention& op, int64_t num_tokens, int64_t max_tokens) {
  std::vector<TokenBlock> blocks;
  for (int64_t token = 0; token < num_tokens; ++token) {
    const Range keys = keys_of(op, token);
    const bool new_request = token == 0 || op.req_indices[token] != op.req_indices[token - 1];
    if (new_request || blocks.back().tokens.size() == max_tokens) blocks.push_back({{token, token}, keys});
    TokenBlock& block = blocks.back();
    block.tokens.end = token + 1;
    block.keys = {least(block.keys.begin, keys.begin), most(block.keys.end, keys.end)};
  }
  return blocks;
}

// A block is split where one head of it is more than a task's fair share of the batch. Fewer than kTasksPerThread
// heads for each thread can be that large, which bounds the stored results however many tokens there are.
inline AttentionTasks share_out_attention(const Attention& op, int64_t num_tokens, int threads) {
  const int64_t group = op.q_heads / op.kv.heads;
  const std::vector<TokenBlock> blocks = token_blocks(op, num_tokens, ceil_div(kQueriesPerTask, group));
  int64_t total_cost = 0;
  for (const TokenBlock& block : blocks) total_cost += block.cost(group) * op.kv.heads;
  const int64_t fair_share = total_cost / (threads * kTasksPerThread);

  AttentionTasks shared;
  shared.tasks.reserve(blocks.size());
  for (const TokenBlock& block : blocks) {
    const Range parts = block.parts();
    if (threads == 1 || parts.size() <= 1 || block.cost(group) <= fair_share) {
      shared.tasks.push_back({block.tokens, parts, false, 0});
      continue;
    }
    shared.merges.push_back({block.tokens, {shared.stored, shared.stored + parts.size()}});
    shared.stored_queries = most(shared.stored_queries, block.tokens.size() * group);
    for (int64_t part = parts.begin; part < parts.end; ++part)
      shared.tasks.push_back({block.tokens, {part, part + 1}, true, shared.stored++});
  }
  return shared;
}

}  // namespace
}  // namespace pdspec
