#include "propose.h"

#include <algorithm>

namespace pdspec {
namespace {

using Id = Trie::Id;

// How many sightings the estimate from shorter matches is worth, against the counts of the next longer match.
constexpr float kShortMatchWeight = 3.f;

// The end of a context that the trie has seen go on.
struct Match {
  Id node;
  int length;
};

// A node of the tree. Its matches are a run of Grower::matches_, shortest first.
struct Branch {
  DraftToken draft;
  int first_match, end_match;
};

class Grower {
 public:
  Grower(const Trie& trie, const Search& search, int32_t tenant) : trie_(trie), search_(search), tenant_(tenant) {
    matches_.reserve(256);
    tree_.reserve(1 + search.num_draft_tokens);
  }

  void start(const Tokens& context) {
    const int32_t* end = context.data() + context.size();
    for (int window = 1; window <= std::min<int64_t>(search_.max_window, context.size()); ++window)
      if (const Id node = trie_.find(end - window, end, tenant_)) suffixes_.push_back({node, window});
    plant(1.f);
  }

  // Moves the root on by the likeliest token, and returns it. -1 if the trie knows of none.
  int32_t advance() {
    const Branch root = tree_[0];
    if (root.first_match == root.end_match) return -1;
    trie_.frequent_children(matches_[root.end_match - 1].node, 1, children_);
    if (children_.empty()) return -1;
    const int32_t token = trie_.token(children_[0]);
    const float accept_prob = follow(0, token).draft.accept_prob;

    longer_.clear();
    if (const Id node = trie_.find(&token, &token + 1, tenant_)) longer_.push_back({node, 1});
    for (const Match& suffix : suffixes_) {
      if (suffix.length == search_.max_window) break;
      if (const Id node = trie_.child(suffix.node, token)) longer_.push_back({node, suffix.length + 1});
    }
    suffixes_.swap(longer_);
    plant(accept_prob);
    return token;
  }

  Tree grow() {
    if (search_.breadth_first) {
      grow_breadth_first();
    } else {
      grow_best_first();
    }
    Tree drafts;
    drafts.reserve(tree_.size() - 1);
    for (size_t i = 1; i < tree_.size(); ++i) drafts.push_back(tree_[i].draft);
    return ranked(drafts);
  }

 private:
  void plant(float accept_prob) {
    matches_.clear();
    for (const Match& suffix : suffixes_)
      if (suffix.length >= search_.min_window && trie_.continuations(suffix.node)) matches_.push_back(suffix);
    tree_.assign(1, {{0, 0, accept_prob}, 0, int(matches_.size())});
  }

  Branch follow(int parent, int32_t token) {
    const int first = int(matches_.size());
    float accept_prob = 0.f;
    for (int i = tree_[parent].first_match; i < tree_[parent].end_match; ++i) {
      const Match match = matches_[i];
      const Id next = trie_.child(match.node, token);
      if (next) matches_.push_back({next, match.length + 1});
      const float seen = next ? float(trie_.count(next)) : 0.f;
      const float total = float(trie_.continuations(match.node));
      accept_prob = (seen + kShortMatchWeight * accept_prob) / (total + kShortMatchWeight);
    }
    const float path_prob = tree_[parent].draft.accept_prob * std::min(accept_prob, 1.f);
    return {{token, parent, path_prob}, first, int(matches_.size())};
  }

  static int find_branch(const std::vector<Branch>& branches, size_t from, int parent, int32_t token) {
    for (size_t i = from; i < branches.size(); ++i)
      if (branches[i].draft.parent == parent && branches[i].draft.token == token) return int(i);
    return -1;
  }

  // PROB: always adds the likeliest draft token that hangs from the tree so far.
  void grow_best_first() {
    std::vector<Branch> open;
    while (int(tree_.size()) <= search_.num_draft_tokens) {
      const int parent = int(tree_.size()) - 1;
      const size_t siblings = open.size();
      for (int i = tree_[parent].end_match - 1; i >= tree_[parent].first_match; --i) {
        trie_.frequent_children(matches_[i].node, search_.max_breadth, children_);
        for (Id child : children_)
          if (find_branch(open, siblings, parent, trie_.token(child)) < 0)
            open.push_back(follow(parent, trie_.token(child)));
      }
      if (open.empty()) return;
      const auto best = std::max_element(open.begin(), open.end(), [](const Branch& a, const Branch& b) {
        return a.draft.accept_prob < b.draft.accept_prob;
      });
      tree_.push_back(*best);
      open.erase(best);
    }
  }

  // BFS: spends the draft tokens level by level on the longest match, then on shorter ones. The longer the text matched
  // so far, the surer its continuation, so breadth falls from its maximum at the shortest window to its minimum at the
  // longest.
  void grow_breadth_first() {
    struct Visit {
      int branch;
      Match match;
    };
    const int window_range = std::max(1, search_.max_window - search_.min_window);
    const int breadth_range = search_.max_breadth - search_.min_breadth;
    std::vector<Visit> queue;
    queue.reserve(1 + search_.num_draft_tokens);
    for (int i = tree_[0].end_match - 1; i >= 0; --i) {
      queue.assign(1, {0, matches_[i]});
      for (size_t next = 0; next < queue.size(); ++next) {
        if (int(tree_.size()) > search_.num_draft_tokens) return;
        const Visit visit = queue[next];
        const int shortfall = std::max(0, search_.max_window - visit.match.length);
        const int breadth = search_.min_breadth + breadth_range * shortfall / window_range;
        trie_.frequent_children(visit.match.node, breadth, children_);
        for (Id child : children_) {
          int branch = find_branch(tree_, visit.branch + 1, visit.branch, trie_.token(child));
          if (branch < 0) {
            if (int(tree_.size()) > search_.num_draft_tokens) return;
            branch = int(tree_.size());
            tree_.push_back(follow(visit.branch, trie_.token(child)));
          }
          queue.push_back({branch, {child, visit.match.length + 1}});
        }
      }
    }
  }

  const Trie& trie_;
  const Search& search_;
  const int32_t tenant_;
  std::vector<Match> suffixes_;  // the ends of the root's context that the trie has, shortest first
  std::vector<Match> longer_;    // scratch for the next `suffixes_`
  std::vector<Match> matches_;
  std::vector<Branch> tree_;  // the root, then the draft tokens
  std::vector<Id> children_;
};

}  // namespace

Tree propose_tree(const Trie& trie, const Tokens& context, const Search& search, int32_t tenant,
                  const PendingStep* pending) {
  Grower grower(trie, search, tenant);
  grower.start(context);
  // A step commits the draft tokens that it accepts, and then one token of the target's own.
  for (int node = 0; pending;) {
    const int32_t token = grower.advance();
    if (token < 0) return {};
    node = find_child(pending->tree, pending->num_draft_tokens, node, token);
    if (!node) break;
  }
  return grower.grow();
}

}  // namespace pdspec
