#include "expand.h"

#include <algorithm>
#include <deque>
#include <numeric>

namespace pdspec {
namespace {

using Id = Trie::Id;

// How many sightings the estimate from shorter matches is worth, against the counts of the next longer match.
constexpr float kShortMatchWeight = 3.f;

struct Branch {
  Guess guess;
  std::vector<Id> matches;  // where each matched window leads along this path, shortest window first
};

Branch follow(const Trie& trie, const std::vector<Branch>& tree, int parent, int32_t token) {
  Branch branch{{token, parent, 0.f}, {}};
  float chance = 0.f;
  for (Id match : tree[parent].matches) {
    const Id next = trie.child(match, token);
    if (next) branch.matches.push_back(next);
    const float seen = next ? float(trie.count(next)) : 0.f;
    chance = (seen + kShortMatchWeight * chance) / (float(trie.continuations(match)) + kShortMatchWeight);
  }
  branch.guess.chance = tree[parent].guess.chance * std::min(chance, 1.f);
  return branch;
}

int find_child(const std::vector<Branch>& branches, size_t from, int parent, int32_t token) {
  for (size_t i = from; i < branches.size(); ++i)
    if (branches[i].guess.parent == parent && branches[i].guess.token == token) return int(i);
  return -1;
}

// PROB: always adds the likeliest guess that hangs from the tree so far.
void grow_best_first(const Trie& trie, const Search& search, std::vector<Branch>& tree) {
  std::vector<Branch> open;
  while (int(tree.size()) <= search.guesses) {
    const int parent = int(tree.size()) - 1;
    const size_t siblings = open.size();
    const auto& matches = tree.back().matches;
    for (auto match = matches.rbegin(); match != matches.rend(); ++match)
      for (Id child : trie.frequent_children(*match, search.max_breadth))
        if (find_child(open, siblings, parent, trie.token(child)) < 0)
          open.push_back(follow(trie, tree, parent, trie.token(child)));
    if (open.empty()) return;
    const auto best = std::max_element(
        open.begin(), open.end(), [](const Branch& a, const Branch& b) { return a.guess.chance < b.guess.chance; });
    tree.push_back(std::move(*best));
    open.erase(best);
  }
}

// BFS: spends the guesses level by level on the longest match, then on shorter ones. The longer the text matched so
// far, the surer its continuation, so breadth falls from its maximum at the shortest window to its minimum at the
// longest.
void grow_breadth_first(const Trie& trie, const Search& search, const std::vector<int>& windows,
                        std::vector<Branch>& tree) {
  struct Visit {
    int branch;
    Id node;
    int matched;
  };
  const int window_range = std::max(1, search.max_window - search.min_window);
  for (int i = int(windows.size()) - 1; i >= 0; --i) {
    for (std::deque<Visit> queue{{0, tree[0].matches[i], windows[i]}}; !queue.empty(); queue.pop_front()) {
      const Visit visit = queue.front();
      const int shortfall = std::max(0, search.max_window - visit.matched);
      const int breadth = search.min_breadth + (search.max_breadth - search.min_breadth) * shortfall / window_range;
      for (Id child : trie.frequent_children(visit.node, breadth)) {
        int branch = find_child(tree, 1, visit.branch, trie.token(child));
        if (branch < 0) {
          if (int(tree.size()) > search.guesses) return;
          branch = int(tree.size());
          tree.push_back(follow(trie, tree, visit.branch, trie.token(child)));
        }
        queue.push_back({branch, child, visit.matched + 1});
      }
    }
  }
}

std::vector<Guess> ranked(const std::vector<Branch>& tree) {
  std::vector<int> order(tree.size()), rank(tree.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return tree[a].guess.chance > tree[b].guess.chance; });
  std::vector<Guess> guesses;
  for (size_t i = 1; i < order.size(); ++i) {
    rank[order[i]] = int(i);
    const Guess& guess = tree[order[i]].guess;
    guesses.push_back({guess.token, rank[guess.parent], guess.chance});
  }
  return guesses;
}

}  // namespace

std::vector<Guess> expand(const Trie& trie, const Tokens& context, const Search& search, int32_t tenant) {
  std::vector<Branch> tree{{{0, 0, 1.f}, {}}};
  std::vector<int> windows;
  const int32_t* end = context.data() + context.size();
  for (int window = search.min_window; window <= std::min<int64_t>(search.max_window, context.size()); ++window) {
    const Id match = trie.find(end - window, end, tenant);
    if (match && trie.continuations(match)) tree[0].matches.push_back(match), windows.push_back(window);
  }
  search.breadth_first ? grow_breadth_first(trie, search, windows, tree) : grow_best_first(trie, search, tree);
  return ranked(tree);
}

}  // namespace pdspec
