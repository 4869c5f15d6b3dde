#include "corpus.h"

namespace pdspec {

Corpus::Corpus(int64_t capacity, int depth) : trie_(capacity, depth) {
  learner_ = std::thread([this] {
    for (;; insert_next()) {
      std::unique_lock lock(queue_mutex_);
      queued_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
      if (stopping_) return;
    }
  });
}

Corpus::~Corpus() {
  {
    std::lock_guard lock(queue_mutex_);
    stopping_ = true;
  }
  queued_.notify_one();
  learner_.join();
}

void Corpus::insert(Tokens tokens, int64_t known, int32_t tenant) {
  {
    std::lock_guard lock(queue_mutex_);
    queue_.push_back({std::move(tokens), known, tenant});
  }
  queued_.notify_one();
}

// An insert leaves the queue only under the trie's lock, so an empty queue seen here means that all are done.
bool Corpus::insert_next() {
  std::lock_guard trie_lock(trie_mutex_);
  std::unique_lock queue_lock(queue_mutex_);
  if (queue_.empty()) return false;
  const Insert next = std::move(queue_.front());
  queue_.pop_front();
  queue_lock.unlock();
  trie_.insert(next.tokens, next.known, next.tenant);
  return true;
}

// The caller helps, which for a step's few tokens is quicker than waiting for the learner to wake.
void Corpus::synchronize() {
  while (insert_next()) {
  }
}

void Corpus::reset() {
  std::lock_guard trie_lock(trie_mutex_);
  std::lock_guard queue_lock(queue_mutex_);
  queue_.clear();
  trie_.clear();
}

std::vector<std::vector<Guess>> Corpus::match(const std::vector<Tokens>& contexts, const Search& search,
                                              const std::vector<int32_t>& tenants) {
  std::lock_guard lock(trie_mutex_);
  std::vector<std::vector<Guess>> trees;
  for (size_t i = 0; i < contexts.size(); ++i)
    trees.push_back(expand(trie_, contexts[i], search, i < tenants.size() ? tenants[i] : 0));
  return trees;
}

int64_t Corpus::size() {
  std::lock_guard lock(trie_mutex_);
  return trie_.size();
}

uint32_t Corpus::count(const Tokens& ngram) {
  std::lock_guard lock(trie_mutex_);
  return trie_.count(trie_.find(ngram.data(), ngram.data() + ngram.size()));
}

}  // namespace pdspec
