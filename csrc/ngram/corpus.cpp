#include "corpus.h"

#include <algorithm>

namespace pdspec {
namespace {

constexpr int64_t kSlice = 32;              // n-gram starts learnt under one hold of the trie's lock
constexpr int64_t kMostQueued = 4'000'000;  // tokens in a queue, beyond which its oldest lessons are dropped

}  // namespace

Corpus::Corpus(int64_t capacity, int depth) : depth_(depth), trie_(capacity, depth) {
  learner_ = std::thread([this] {
    for (;; learn_slice()) {
      std::unique_lock lock(queue_mutex_);
      queued_.wait(lock, [&] { return stopping_ || next_queue(); });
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

// A mutex is not fair: the learner would take it again before a reader woke. Whoever waits for it holds the turnstile,
// and so is next.
std::unique_lock<std::mutex> Corpus::lock_trie() {
  std::lock_guard turnstile(turnstile_);
  return std::unique_lock(trie_mutex_);
}

void Corpus::insert(std::vector<Lesson> lessons, bool urgent) {
  {
    std::lock_guard lock(queue_mutex_);
    Queue& queue = urgent ? urgent_ : backlog_;
    while (queue.tokens > kMostQueued) {
      queue.tokens -= queue.lessons.front().tokens.size();
      queue.lessons.pop_front();
    }
    for (Lesson& lesson : lessons) {
      queue.tokens += lesson.tokens.size();
      queue.lessons.push_back(std::move(lesson));
    }
  }
  queued_.notify_one();
}

// Under queue_mutex_.
Corpus::Queue* Corpus::next_queue() {
  for (Queue* queue : {&urgent_, &backlog_})
    if (queue->begun || !queue->lessons.empty()) return queue;
  return nullptr;
}

// Says whether there was anything to learn.
bool Corpus::learn_slice() {
  const auto trie_lock = lock_trie();
  std::unique_lock queue_lock(queue_mutex_);
  Queue* queue = next_queue();
  if (!queue) return false;
  Lesson& lesson = queue->current;
  if (!queue->begun) {
    lesson = std::move(queue->lessons.front());
    queue->lessons.pop_front();
    queue->tokens -= lesson.tokens.size();
    queue->begun = true;
  }
  queue_lock.unlock();

  const int64_t length = int64_t(lesson.tokens.size());
  for (int64_t tried = 0; lesson.skip_seen && tried < kSlice; ++tried) {
    const int32_t* run = lesson.tokens.data() + lesson.num_counted;
    lesson.skip_seen = lesson.num_counted + depth_ <= length && trie_.find(run, run + depth_, lesson.tenant);
    if (lesson.skip_seen) lesson.num_counted += depth_;
  }
  if (lesson.skip_seen) return true;

  const int64_t first = std::max(lesson.next, lesson.num_counted - depth_ + 1);
  lesson.next = std::min(first + kSlice, length);
  if (lesson.num_counted < length) trie_.insert(lesson.tokens, lesson.num_counted, lesson.tenant, first, lesson.next);
  if (lesson.next == length) {
    queue_lock.lock();
    queue->begun = false;
  }
  return true;
}

bool Corpus::catch_up(int64_t slices) {
  for (; slices > 0; --slices)
    if (!learn_slice()) return true;
  std::lock_guard lock(queue_mutex_);
  return !next_queue();
}

void Corpus::reset() {
  const auto trie_lock = lock_trie();
  std::lock_guard queue_lock(queue_mutex_);
  urgent_ = {};
  backlog_ = {};
  trie_.clear();
}

std::vector<Tree> Corpus::match(const std::vector<Query>& queries, const Search& search) {
  const auto lock = lock_trie();
  std::vector<Tree> trees;
  trees.reserve(queries.size());
  for (const Query& query : queries)
    trees.push_back(propose_tree(trie_, query.context, search, query.tenant, query.pending));
  return trees;
}

int64_t Corpus::size() {
  const auto lock = lock_trie();
  return trie_.size();
}

uint32_t Corpus::count(const Tokens& ngram) {
  const auto lock = lock_trie();
  return trie_.count(trie_.find(ngram.data(), ngram.data() + ngram.size()));
}

}  // namespace pdspec
