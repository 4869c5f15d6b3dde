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
    corpus.insert({{text(), int64_t(random() % 8), 0, random() % 4 == 0}}, random() % 2 == 0);
    if (random() % 4 == 0) corpus.catch_up(random() % 9);
    if (random() % 200 == 0) corpus.reset();
    const Tokens first = text(), second = text();
    const Tree launched = {{0, 0, 0.5f}, {1, 1, 0.2f}};
    const PendingStep pending{launched, int(random() % 3)};
    const Search search{1, 4, 1, 5, random() % 2 == 0, 12};
    for (const auto& tree : corpus.match({{first, 0, nullptr}, {second, 0, &pending}}, search))
      for (size_t i = 0; i < tree.size(); ++i)
        if (tree[i].parent > int(i) || tree.size() > 12) std::abort();
    if (corpus.size() > capacity) std::abort();
  }
}

int main() {
  for (int64_t capacity : {6, 7, 300, 100000}) {
    Corpus corpus(capacity, 6);
    std::vector<std::thread> threads;
    for (unsigned seed = 0; seed < 3; ++seed) threads.emplace_back(hammer, std::ref(corpus), capacity, seed);
    for (auto& thread : threads) thread.join();
    corpus.insert({{Tokens(1000, 1)}}, false);  // still queued, perhaps, when the corpus is destroyed
  }
  std::puts("ok");
}
