// Grows a draft tree from what the trie has seen after the ends of a context.
#pragma once

#include "../drafts/tree.h"
#include "trie.h"

namespace pdspec {

struct Search {
  int min_window, max_window;    // the lengths of context to match
  int min_breadth, max_breadth;  // children taken from one trie node
  bool breadth_first;
  int num_draft_tokens;
};

// A step that has been launched and not read. It verifies the first `num_draft_tokens` of `tree`.
struct PendingStep {
  const Tree& tree;
  int num_draft_tokens;
};

// With a `pending` step, the context is that step's tokens short. The tree then follows the tokens that the step is
// likeliest to commit, and its acceptance probabilities allow for the step committing others.
Tree propose_tree(const Trie& trie, const Tokens& context, const Search& search, int32_t tenant,
                  const PendingStep* pending = nullptr);

}  // namespace pdspec
