// The arguments of the operations for gated delta nets. pdspec/kernels/delta_net.py describes their tensors, and
// pdspec/core/state_layout.py a key head's record.
#pragma once

#include <cstdint>

namespace pdspec {

constexpr int64_t kLargestConv = 8;

struct StateShape {
  int64_t layers, key_heads, group, key_dim, value_dim, conv_size, nodes;

  __attribute__((always_inline)) int64_t channels() const { return 2 * key_dim + group * value_dim; }
  __attribute__((always_inline)) int64_t projected() const { return channels() + group * value_dim; }
  __attribute__((always_inline)) int64_t matrix_floats() const { return key_dim * value_dim; }  // of a value head
  __attribute__((always_inline)) int64_t window_floats() const { return (conv_size - 1) * channels(); }
  __attribute__((always_inline)) int64_t node_floats() const { return channels() + 2 * group; }

  __attribute__((always_inline)) int64_t matrix_at(int64_t layer, int64_t member) const {
    return (layer * group + member) * matrix_floats();
  }
  __attribute__((always_inline)) int64_t window_at(int64_t layer) const {
    return matrix_at(layers, 0) + layer * window_floats();
  }
  __attribute__((always_inline)) int64_t node_at(int64_t layer, int64_t node) const {
    return window_at(layers) + (layer * nodes + node) * node_floats();
  }

  // For one task: a window, and then the inputs and a matrix for each node.
  __attribute__((always_inline)) int64_t scratch_floats() const {
    return window_floats() + nodes * (node_floats() + matrix_floats()) + node_floats() + 16;
  }
};

struct StateCache {
  StateShape shape;
  float* data;
  int64_t page_stride, page_floats;
  const int32_t* pages;
  int64_t pages_each;
  const int32_t* snapshot_pages;
  int64_t snapshot_pages_each;
  const int64_t *snapshot_at, *tentative;
};

struct DeltaWeights {
  const float *conv, *decay_rate, *dt_bias, *norm;
  float eps;
};

struct DeltaNet {
  StateCache cache;
  DeltaWeights weights;
  int64_t layer;
  const float *qkvz, *ba;
  const int64_t *req_indices, *prefixes;
  const uint64_t* masks;
  float* out;
};

// Its arrays are by request of the step, and its weights are those of the first `layers`.
struct CommitStates {
  StateCache cache;
  DeltaWeights weights;
  int64_t layers;
  const int64_t *req_indices, *num_draft_tokens, *roots, *path, *depth;
  int64_t width;  // of a path
};

// x *= sigmoid(gate)
struct SigmoidGate {
  float* x;
  const float* gate;
  int64_t size;
};

}  // namespace pdspec
