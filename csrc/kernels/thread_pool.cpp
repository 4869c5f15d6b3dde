#include "thread_pool.h"

#include <chrono>

namespace pdspec {
namespace {

// Longer than the gap between two operations of a step, and far shorter than a time slice.
constexpr auto kSpin = std::chrono::microseconds(100);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Condition>
void ThreadPool::Gate::wait(Condition done) {
  if (done()) return;
  for (const auto until = std::chrono::steady_clock::now() + kSpin; std::chrono::steady_clock::now() < until; relax())
    if (done()) return;
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, done);
  --sleepers_;
}

void ThreadPool::Gate::wake() {
  if (sleepers_ == 0) return;
  {
    std::lock_guard lock(mutex_);
  }  // a sleeper has now either seen the change or begun to wait
  changed_.notify_all();
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back([this, thread] { help(thread); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  opened_.wake();
  for (auto& helper : helpers_) helper.join();
}

void ThreadPool::run(int64_t count, const std::function<void(int64_t)>& task) {
  tasks_run_ += count;
  if (count <= 1 || size() == 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(count * thread / size(), std::memory_order_relaxed);
    shares_[thread].end = count * (thread + 1) / size();
  }
  task_ = &task;
  ++job_;
  opened_.wake();
  run_tasks(0);
  ++job_;
  left_.wait([&] { return joined_ == 0; });
}

void ThreadPool::help(int thread) {
  for (uint64_t done = 0;;) {
    uint64_t job = 0;
    opened_.wait([&] { return stopping_ || (job = job_) != done; });
    if (stopping_) return;
    done = job;
    if (job % 2 == 0) continue;
    ++joined_;
    if (job_ == job) run_tasks(thread);  // still open, so the caller will wait for this thread
    --joined_;
    left_.wake();
  }
}

void ThreadPool::run_tasks(int thread) {
  for (int i = 0; i < size(); ++i) {
    Share& share = shares_[(thread + i) % size()];
    for (int64_t task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) (*task_)(task);
  }
}

}  // namespace pdspec
