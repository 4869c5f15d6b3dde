// A trie that learns on a background thread. Every method may be called from any thread.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "expand.h"

namespace pdspec {

class Corpus {
 public:
  Corpus(int64_t capacity, int depth);
  ~Corpus();

  // Queues Trie::insert and returns at once. Inserts take effect in the order given.
  void insert(Tokens tokens, int64_t known, int32_t tenant = 0);
  // Returns when every insert queued before the call has taken effect.
  void synchronize();
  // Forgets everything, queued inserts too.
  void reset();

  // `tenants` has one for each context, or is empty where all are tenant 0.
  std::vector<std::vector<Guess>> match(const std::vector<Tokens>& contexts, const Search& search,
                                        const std::vector<int32_t>& tenants = {});
  int64_t size();
  uint32_t count(const Tokens& ngram);

 private:
  struct Insert {
    Tokens tokens;
    int64_t known;
    int32_t tenant;
  };

  bool insert_next();

  std::mutex trie_mutex_;  // taken before queue_mutex_
  Trie trie_;
  std::mutex queue_mutex_;
  std::condition_variable queued_;
  std::deque<Insert> queue_;
  bool stopping_ = false;
  std::thread learner_;
};

}  // namespace pdspec
