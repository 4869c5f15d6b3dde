// Runs an operation over a batch: picks the instruction set and shares the operation out among threads.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "args.h"
#include "thread_pool.h"

namespace pdspec {

// Fills `weight` from a row-major matrix, or from a gate matrix and an up matrix. Codes come one to a byte.
struct Pack {
  const void *matrix, *up;
  Packed weight;
};

// out[i] = weight[tokens[i]], read from the packed form so that a tied head is held once.
struct Embed {
  Packed weight;
  const int64_t* tokens;
  float* out;
};

// Writes, or adds, vectors of `size` to vectors that are `out_stride` apart.
struct Place {
  const float* x;
  float* out;
  int64_t size, out_stride;
  bool add;
};

// out[i] = x[order[i]], for each token
struct Gather {
  const float* x;
  const int32_t* order;
  float* out;
  int64_t x_size, size;
};

// x *= factor
struct Scale {
  float* x;
  int64_t size;
  float factor;
};

// Copies slot from[i] to slot to[i] in every layer, in rising i.
struct CopySlots {
  char* pool;
  int64_t page_bytes, page_size;
  int64_t planes, slot_bytes;  // a page starts with `planes` arrays of [page_size] slots
  const int64_t *from, *to;
};

class Cpu {
 public:
  // What this processor can run, fastest first.
  static std::vector<std::string> instruction_sets();

  Cpu(const std::string& instruction_set, int threads);

  int64_t lanes() const { return isa_.lanes; }
  int64_t tasks_run() const { return pool_.tasks_run(); }

  int64_t stream_bytes(const Packed& weight) const;  // of each of its streams
  void pack(const Pack& op);
  void search_scales(const ScaleSearch& op);
  void run(const Embed& op, int64_t num_tokens);
  void run(const Linear& op, int64_t num_tokens);
  void run(const Norm& op, int64_t num_tokens);
  void run(const Place& op, int64_t num_tokens);
  void run(const Gather& op, int64_t num_tokens);
  void run(const Scale& op, int64_t num_tokens);
  void run(const Rope& op, int64_t num_tokens);
  void run(const Attention& op, int64_t num_tokens);
  void run(const StoreLatent& op, int64_t num_tokens);
  void run(const LatentAttention& op, int64_t num_tokens);
  void run(const DeltaNet& op, int64_t num_tokens);
  void run(const CommitStates& op, int64_t requests);
  void run(const SigmoidGate& op, int64_t num_tokens);
  void run(const Route& op, int64_t num_tokens);
  void run(const Experts& op, int64_t num_tokens);
  void run(const Sample& op, int64_t rows);
  void run(const CopySlots& op, int64_t copies);

 private:
  template <class Body>
  void for_each_token(int64_t num_tokens, Body body) {
    constexpr int64_t kTokensPerTask = 8;
    pool_.run((num_tokens + kTokensPerTask - 1) / kTokensPerTask, [&](int64_t task) {
      const int64_t first = task * kTokensPerTask;
      const int64_t end = std::min(num_tokens, first + kTokensPerTask);
      for (int64_t token = first; token < end; ++token) body(token);
    });
  }

  void pack_words(const Pack& op);

  const Isa& isa_;
  ThreadPool pool_;
};

}  // namespace pdspec
