// Runs numbered tasks on the calling thread and some helpers.
//
// Workers often share cores with each other and with the balancer, so nothing here waits for a thread that is not
// running a task: the caller does whatever the helpers have not taken, and every spin soon turns into a sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace pdspec {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(shares_.size()); }
  int64_t tasks_run() const { return tasks_run_; }  // shows how finely operations are shared out

  // Calls task(0) to task(count - 1), each once, and returns when all are done. One caller at a time.
  void run(int64_t count, const std::function<void(int64_t)>& task);

 private:
  // A place to wait: briefly by spinning, then asleep.
  class Gate {
   public:
    template <class Condition>
    void wait(Condition done);
    void wake();

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<int> sleepers_{0};
  };

  // Each thread starts on its own run of tasks, which keeps its reads sequential, then takes from the others' runs.
  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  void help(int thread);
  void run_tasks(int thread);

  std::vector<Share> shares_;
  const std::function<void(int64_t)>* task_ = nullptr;
  alignas(64) std::atomic<uint64_t> job_{0};  // odd while helpers may join
  alignas(64) std::atomic<int> joined_{0};
  std::atomic<bool> stopping_{false};
  Gate opened_, left_;
  std::vector<std::thread> helpers_;
  alignas(64) int64_t tasks_run_ = 0;
};

}  // namespace pdspec
