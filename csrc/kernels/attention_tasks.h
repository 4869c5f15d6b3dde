// Shares attention out as tasks. A plan decides only which thread computes a part, so it cannot change a result.
#pragma once

#include <vector>

#include "parts.h"

namespace pdspec {
namespace {

constexpr int64_t kQueriesPerTask = 48;
constexpr int64_t kTasksPerThread = 4;  // enough for threads to finish at about the same time
constexpr int64_t kKeyReadCost = 16;    // reading and widening a key costs about as much as this many queries do

// Neighbouring rows of one request, which read each key once between them.
struct RowBlock {
  Range rows;
  Range keys;  // from the oldest key of any row to the newest

  Range parts() const { return {keys.begin / kKeysPerPart, ceil_div(keys.end, kKeysPerPart)}; }
  int64_t cost(int64_t group) const { return keys.size() * (rows.size() * group + kKeyReadCost); }
};

// One task for each KV head.
struct AttentionTask {
  Range rows;
  Range parts;
  bool split;      // whether the rows have other parts, in other tasks
  int64_t stored;  // if so, the number of this part's stored result
};

// The stored results of one split block, in the order of its parts.
struct MergeTask {
  Range rows;
  Range stored;
};

struct AttentionPlan {
  std::vector<AttentionTask> tasks;
  std::vector<MergeTask> merges;
  int64_t stored = 0;          // how many results are stored for each KV head
  int64_t stored_queries = 0;  // the most queries in one of them
};

inline std::vector<RowBlock> row_blocks(const Attention& op, int64_t rows, int64_t most_rows) {
  std::vector<RowBlock> blocks;
  for (int64_t row = 0; row < rows; ++row) {
    const Range keys = keys_of(op, row);
    if (row == 0 || op.seats[row] != op.seats[row - 1] || blocks.back().rows.size() == most_rows)
      blocks.push_back({{row, row}, keys});
    RowBlock& block = blocks.back();
    block.rows.end = row + 1;
    block.keys = {least(block.keys.begin, keys.begin), most(block.keys.end, keys.end)};
  }
  return blocks;
}

// A block is split where one head of it is more than a task's fair share of the batch. Fewer than kTasksPerThread
// heads for each thread can be that large, which bounds the stored results however many rows there are.
inline AttentionPlan plan_attention(const Attention& op, int64_t rows, int threads) {
  const int64_t group = op.q_heads / op.kv.heads;
  const std::vector<RowBlock> blocks = row_blocks(op, rows, ceil_div(kQueriesPerTask, group));
  int64_t total_cost = 0;
  for (const RowBlock& block : blocks) total_cost += block.cost(group) * op.kv.heads;
  const int64_t fair_share = total_cost / (threads * kTasksPerThread);

  AttentionPlan plan;
  plan.tasks.reserve(blocks.size());
  for (const RowBlock& block : blocks) {
    const Range parts = block.parts();
    if (threads == 1 || parts.size() <= 1 || block.cost(group) <= fair_share) {
      plan.tasks.push_back({block.rows, parts, false, 0});
      continue;
    }
    plan.merges.push_back({block.rows, {plan.stored, plan.stored + parts.size()}});
    plan.stored_queries = most(plan.stored_queries, block.rows.size() * group);
    for (int64_t part = parts.begin; part < parts.end; ++part)
      plan.tasks.push_back({block.rows, {part, part + 1}, true, plan.stored++});
  }
  return plan;
}

}  // namespace
}  // namespace pdspec
