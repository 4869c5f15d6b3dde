#include "tree.h"

#include <algorithm>
#include <numeric>

namespace pdspec {

Tree ranked(const Tree& tree) {
  std::vector<int> order(tree.size());
  std::iota(order.begin(), order.end(), 0);
  // A tie keeps its order, so parents stay first.
  std::sort(order.begin(), order.end(), [&](int a, int b) {
    if (tree[a].accept_prob == tree[b].accept_prob) return a < b;
    return tree[a].accept_prob > tree[b].accept_prob;
  });
  std::vector<int32_t> new_node(1 + tree.size());
  Tree sorted;
  sorted.reserve(tree.size());
  for (int index : order) {
    const DraftToken& draft = tree[index];
    sorted.push_back({draft.token, new_node[draft.parent], draft.accept_prob});
    new_node[index + 1] = int32_t(sorted.size());
  }
  return sorted;
}

Tree fuse(const Tree& first, const Tree& second, int most) {
  Tree merged;
  // For each draft token: the probability, given its parent, that no drafter is right about it.
  std::vector<float> miss;
  for (const Tree* tree : {&first, &second}) {
    std::vector<int> merged_node{0};
    for (const DraftToken& draft : *tree) {
      const int parent = merged_node[draft.parent];
      int node = find_child(merged, int(merged.size()), parent, draft.token);
      if (!node) {
        merged.push_back({draft.token, parent, 0.f});
        miss.push_back(1.f);
        node = int(merged.size());
      }
      miss[node - 1] *= 1.f - std::min(given_parent(*tree, draft), 1.f);
      merged_node.push_back(node);
    }
  }

  // The probability that each node's children claim between them. Only one of them can be right.
  std::vector<float> claimed(1 + merged.size());
  for (size_t i = 0; i < merged.size(); ++i) claimed[merged[i].parent] += 1.f - miss[i];
  for (size_t i = 0; i < merged.size(); ++i) {
    const int parent = merged[i].parent;
    const float above = parent ? merged[parent - 1].accept_prob : 1.f;
    merged[i].accept_prob = above * ((1.f - miss[i]) / std::max(claimed[parent], 1.f));
  }
  Tree best = ranked(merged);
  best.resize(std::min<size_t>(best.size(), most));
  return best;
}

Tree cut(const Tree& tree, int depth) {
  std::vector<int> depths{0};
  std::vector<int32_t> new_node{0};
  Tree kept;
  for (const DraftToken& draft : tree) {
    depths.push_back(depths[draft.parent] + 1);
    if (depths.back() <= depth) kept.push_back({draft.token, new_node[draft.parent], draft.accept_prob});
    new_node.push_back(int32_t(kept.size()));
  }
  return kept;
}

int find_child(const Tree& tree, int num_draft_tokens, int node, int32_t token) {
  const int end = std::min(num_draft_tokens, int(tree.size()));
  for (int i = node; i < end; ++i)
    if (tree[i].parent == node && tree[i].token == token) return i + 1;
  return 0;
}

}  // namespace pdspec
