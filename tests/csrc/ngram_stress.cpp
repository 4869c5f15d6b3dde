// Uses one corpus from several threads at once, for the sanitizers to watch.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "ngram/corpus.h"

using namespace pdspec;

static void hammer(Corpus& corpus, int64_t capacity, unsigned seed) {
  std::mt19937 random(seed);
  const auto text = [&] {
    Tokens tokens(random() % 40);
    for (auto& token : tokens) token = int32_t(random() % (random() % 4 ? 4 : 300));
    return tokens;
  };
  for (int i = 0; i < 400; ++i) {
    corpus.insert(text(), random() % 8);
    if (random() % 4 == 0) corpus.synchronize();
    if (random() % 200 == 0) corpus.reset();
    for (const auto& tree : corpus.match({text(), text()}, {1, 4, 1, 5, random() % 2 == 0, 12}))
      for (size_t guess = 0; guess < tree.size(); ++guess)
        if (tree[guess].parent > int(guess) || tree.size() > 12) std::abort();
    if (corpus.size() > capacity) std::abort();
  }
}

int main() {
  for (int64_t capacity : {6, 7, 300, 100000}) {
    Corpus corpus(capacity, 6);
    std::vector<std::thread> threads;
    for (unsigned seed = 0; seed < 3; ++seed) threads.emplace_back(hammer, std::ref(corpus), capacity, seed);
    for (auto& thread : threads) thread.join();
    corpus.insert(Tokens(1000, 1), 0);  // still queued, perhaps, when the corpus is destroyed
  }
  std::puts("ok");
}
