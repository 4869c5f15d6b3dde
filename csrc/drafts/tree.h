// Draft trees on the host.
#pragma once

#include <cstdint>
#include <vector>

namespace pdspec {

// Nodes are numbered from the root, which is the request's last token. Node i + 1 is draft token i.
struct DraftToken {
  int32_t token;
  int32_t parent;     // a node
  float accept_prob;  // that this token and all its ancestors are accepted
};

// Likeliest first and parents first, so that every prefix of a tree is a tree.
using Tree = std::vector<DraftToken>;

// Puts a tree in that order, given that parents come first and no child is likelier than its parent.
Tree ranked(const Tree& tree);

// The likeliest `most` draft tokens of both trees, with common paths shared. The drafters count as independent
// witnesses, so a token that both propose is likelier than either alone would make it.
Tree fuse(const Tree& first, const Tree& second, int most);

// The draft tokens that are at most `depth` deep.
Tree cut(const Tree& tree, int depth);

// The child of `node` that holds `token`, among the tree's first `num_draft_tokens`. 0 if there is none.
int find_child(const Tree& tree, int num_draft_tokens, int node, int32_t token);

// The probability that a draft token is accepted, given that its parent is.
inline float given_parent(const Tree& tree, const DraftToken& draft) {
  if (draft.accept_prob == 0.f || draft.parent == 0) return draft.accept_prob;
  return draft.accept_prob / tree[draft.parent - 1].accept_prob;
}

}  // namespace pdspec
