// The index arithmetic of a draft model. pdspec/kernels/indexing.py and reference/trees.py define it.
#pragma once

#include "indexing.h"

namespace pdspec {

// Of `batch`, only the request indices and the scheduled tokens are read. `out` is [7, num_tokens]: the fields of
// ForwardBatch, and then the target indices.
void lay_out_draft_extend(const RequestStates& states, const ScheduledBatch& batch, const Accepted& accepted,
                          const int64_t* root_indices, int64_t num_tokens, int64_t width, int64_t* out,
                          int64_t* last_indices);

// For each of a beam's `nodes`, the scores and parents of its `k` children.
void children(const int64_t* numbers, const float* beam_scores, const float* logprobs, int64_t nodes, int64_t k,
              float* scores, int64_t* parents);

void top(const float* scores, int64_t rows, int64_t width, int64_t count, float* best_scores, int64_t* columns);

struct Level {
  const int64_t* req_indices;
  const int64_t* beam_masks;  // [requests, beam_width]
  const int64_t* tokens;      // [requests, beam_width * k]
  const int64_t* columns;     // [requests, k]: the best of those
  int64_t requests, beam_width, k, depth, first_number, draft_slots_ahead;
  bool filters;
};

// `out` is [10, requests * k]: the fields of ForwardBatch, then numbers, parents, seeds and the positions to sample.
void follow(const RequestStates& states, const Level& level, int64_t* out, float* settings);

struct Candidates {
  const int64_t* tokens;
  const float* scores;
  const int64_t* parents;
  int64_t requests, width;
};

// `trees` is [4, requests, 1 + num_draft_tokens], in the order of the fields of Trees.
void build_trees(const Candidates& candidates, int64_t num_draft_tokens, int64_t* trees, float* accept_probs);

}  // namespace pdspec
