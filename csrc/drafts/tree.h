// Draft trees on the host.
#pragma once

#include <cstdint>
#include <vector>

namespace pdspec {

struct Guess {
  int32_t token;
  int32_t parent;  // a node: 0 is the root, the request's last token, and i + 1 is guess i
  float chance;    // of the whole path to here being accepted
};

// Likeliest first and parents first, so that every prefix of a tree is a tree.
using Tree = std::vector<Guess>;

// The same guesses in that order, given parents first and no child likelier than its parent.
Tree ranked(const Tree& tree);

// The likeliest `most` guesses of both trees, with common paths shared. The drafters count as independent witnesses,
// so a guess that both make ranks above what either alone would give it.
Tree fuse(const Tree& first, const Tree& second, int most);

// The guesses that are at most `depth` deep.
Tree cut(const Tree& tree, int depth);

// The child of `node` that holds `token`, among the first `guesses` guesses. 0 if there is none.
int find_child(const Tree& tree, int guesses, int node, int32_t token);

// A guess's chance, given that its parent is accepted.
inline float given_parent(const Tree& tree, const Guess& guess) {
  if (guess.chance == 0.f || guess.parent == 0) return guess.chance;
  return guess.chance / tree[guess.parent - 1].chance;
}

}  // namespace pdspec
