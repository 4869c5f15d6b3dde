// A trie that learns on a background thread, a slice at a time, so that a reader never waits for a whole text.
// Every method may be called from any thread.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "propose.h"

namespace pdspec {

// A text whose n-grams are to be counted, from those that end at tokens[num_counted].
struct Lesson {
  Tokens tokens;
  int64_t num_counted = 0;
  int32_t tenant = 0;
  bool skip_seen = false;  // leave out as much of its start as the trie has already, such as a chat's earlier turns
  int64_t next = 0;        // the first n-gram's start that is yet to be counted
};

struct Query {
  const Tokens& context;
  int32_t tenant;
  const PendingStep* pending;
};

class Corpus {
 public:
  Corpus(int64_t capacity, int depth);
  ~Corpus();

  // Queues lessons and returns at once. Urgent ones pass the others; each kind is learnt in the order given.
  void insert(std::vector<Lesson> lessons, bool urgent);
  // Learns up to `slices` slices on the calling thread. Says whether all that was queued has taken effect.
  bool catch_up(int64_t slices);
  // Forgets everything, queued lessons too.
  void reset();

  std::vector<Tree> match(const std::vector<Query>& queries, const Search& search);
  int depth() const { return depth_; }
  int64_t size();
  uint32_t count(const Tokens& ngram);

 private:
  struct Queue {
    std::deque<Lesson> lessons;
    int64_t tokens = 0;
    Lesson current;  // taken from the queue and partly learnt; under the trie's lock
    bool begun = false;
  };

  std::unique_lock<std::mutex> lock_trie();
  Queue* next_queue();
  bool learn_slice();

  const int depth_;
  std::mutex turnstile_;   // see lock_trie
  std::mutex trie_mutex_;  // taken before queue_mutex_
  Trie trie_;
  std::mutex queue_mutex_;
  std::condition_variable queued_;
  Queue urgent_, backlog_;
  bool stopping_ = false;
  std::thread learner_;
};

}  // namespace pdspec
