// Grows a tree of guesses from what the trie has seen after the ends of a context.
#pragma once

#include "trie.h"

namespace pdspec {

struct Search {
  int min_window, max_window;    // the lengths of context to match
  int min_breadth, max_breadth;  // children taken from one trie node
  bool breadth_first;
  int guesses;
};

struct Guess {
  int32_t token;
  int32_t parent;  // 0 is the context's last token, and i + 1 is guess i
  float chance;    // of the whole path to here being accepted
};

// The guesses come in falling order of chance with parents first, so every prefix of them is a tree.
std::vector<Guess> expand(const Trie& trie, const Tokens& context, const Search& search, int32_t tenant);

}  // namespace pdspec
