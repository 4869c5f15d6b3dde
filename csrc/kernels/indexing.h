// The index arithmetic of a target's step. pdspec/kernels/indexing.py defines it, and names each array's shape.
//
// A step's weights push the interpreter out of every cache, so that even a few PyTorch operations on a few dozen
// numbers show in a small model's step.
#pragma once

#include <cstdint>

namespace pdspec {

struct Trees {
  const int64_t *tokens, *parents, *depths, *masks;
};

// The tensors of RequestStates.
struct RequestStates {
  int32_t* tokens;  // [requests, slots]
  int64_t* lengths;
  const int32_t* page_table;  // [requests, pages]
  const float* settings;
  const int64_t* seeds;
  Trees trees;  // each [requests, nodes]
  int64_t slots, pages, page_size, nodes, padding_index;
};

struct ScheduledBatch {
  const int64_t *req_indices, *num_scheduled_tokens, *num_draft_tokens, *samples, *masked;
  int64_t requests;
};

// `forward_batch` is [6, num_tokens], in the order of ForwardBatch's fields.
void lay_out(const RequestStates& states, const ScheduledBatch& batch, int64_t num_tokens, int64_t width,
             int64_t* forward_batch, int64_t* root_indices);

struct Nodes {
  int64_t count, width;
  int64_t* by_node;  // [6, count]: indices, request indices, numbers, masked, seeds, positions
  float* settings;
  int64_t *places, *roots;
};

void lay_out_nodes(const RequestStates& states, const ScheduledBatch& batch, const int64_t* root_indices,
                   const int64_t* positions, const Nodes& out);

struct Accepted {
  int64_t *path, *depth;
};

// The trees and the samples are [requests, width].
void accept(const Trees& trees, const int64_t* num_draft_tokens, const int64_t* samples, int64_t requests,
            int64_t width, const Accepted& out);

struct Committed {
  int64_t *places, *tokens, *results, *sources, *destinations;
};

// `broken` stands in the results for a token whose peak is not finite.
void commit(const RequestStates& states, const ScheduledBatch& batch, const Nodes& nodes, const Accepted& accepted,
            const int64_t* samples, const float* peaks, int64_t broken, const Committed& out);

}  // namespace pdspec
