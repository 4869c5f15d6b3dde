// One request's recurrent state on one key head: it takes scheduled tokens and accepted paths, and trees only read it.
#pragma once

#include "delta_rule.h"

namespace pdspec {
namespace {

constexpr int kMostNodes = 64;

// A key head's record, in a request's pages or in those of its snapshot.
struct Record {
  const StateCache& cache;
  const int32_t* pages;
  int64_t head;

  float* at(int64_t place) const {
    const int64_t size = cache.page_floats;
    return cache.data + pages[place / size] * cache.page_stride + head * size + place % size;
  }

  // Calls body(address, floats before it, floats) for each part that lies in one page.
  template <class Body>
  void for_each_part(int64_t place, int64_t count, Body body) const {
    for (int64_t done = 0; done < count;) {
      const int64_t size = least(count - done, cache.page_floats - (place + done) % cache.page_floats);
      body(at(place + done), done, size);
      done += size;
    }
  }

  void read(int64_t place, int64_t count, float* out) const {
    for_each_part(place, count, [&](const float* part, int64_t done, int64_t size) {
      __builtin_memcpy(out + done, part, size * sizeof(float));
    });
  }

  void write(int64_t place, int64_t count, const float* values) const {
    for_each_part(place, count, [&](float* part, int64_t done, int64_t size) {
      __builtin_memcpy(part, values + done, size * sizeof(float));
    });
  }

  void find_rows(int64_t layer, int64_t member, MatrixRows& rows) const {
    const StateShape& shape = cache.shape;
    float** next = rows.at;
    for_each_part(shape.matrix_at(layer, member), shape.matrix_floats(), [&](float* part, int64_t, int64_t size) {
      for (int64_t i = 0; i < size; i += shape.value_dim) *next++ = part + i;
    });
  }
};

// One layer of a record. Its window is kept in scratch until `store_window`.
struct HeadState {
  const StateShape& shape;
  const Record record, snapshot;
  const int64_t layer, snapshot_at;
  float *const window, *const prepared;  // the second is [nodes, node_floats]

  HeadState(const StateCache& cache, int64_t req_index, int64_t layer, int64_t head, float* scratch)
      : shape(cache.shape),
        record{cache, cache.pages + req_index * cache.pages_each, head},
        snapshot{cache, cache.snapshot_pages + req_index * cache.snapshot_pages_each, head},
        layer(layer),
        snapshot_at(cache.snapshot_at[req_index]),
        window(scratch),
        prepared(scratch + shape.window_floats()) {
    record.read(shape.window_at(layer), shape.window_floats(), window);
  }

  // The rest of the scratch, from the start of a cache line.
  float* spare() const { return window + round_up(shape.window_floats() + shape.nodes * shape.node_floats(), 16); }

  // Takes the token at `position`. `out` is [group, value_dim], or null.
  void take(const DeltaWeights& weights, int64_t weights_head, const float* x, const float* ba, int64_t position,
            float* out) const {
    const int64_t channels = shape.channels();
    const float* inputs[kLargestConv];
    for (int64_t i = 0; i + 1 < shape.conv_size; ++i) inputs[i] = window + i * channels;
    inputs[shape.conv_size - 1] = x;
    prepare_token(shape, weights, weights_head, inputs, ba, prepared);
    const int64_t kept = shape.window_floats() - channels;
    __builtin_memmove(window, window + channels, kept * sizeof(float));
    __builtin_memcpy(window + kept, x, channels * sizeof(float));

    for (int64_t member = 0; member < shape.group; ++member) {
      MatrixRows rows;
      record.find_rows(layer, member, rows);
      float* own_out = out ? out + member * shape.value_dim : nullptr;
      update_matrix(shape, DeltaToken(shape, prepared, member), rows, rows, own_out);
    }
    if (position + 1 == snapshot_at) write_snapshot();
  }

  void store_window() const { record.write(shape.window_at(layer), shape.window_floats(), window); }

  void write_snapshot() const {
    const int64_t first = shape.matrix_at(layer, 0);
    record.for_each_part(
        first, shape.group * shape.matrix_floats(),
        [&](const float* part, int64_t done, int64_t size) { snapshot.write(first + done, size, part); });
    snapshot.write(shape.window_at(layer), shape.window_floats(), window);
  }
};

// A key head's part of each token's operands.
struct HeadTokens {
  const DeltaNet& op;
  int64_t head;

  int64_t index(int64_t token) const { return token * op.cache.shape.key_heads + head; }
  const float* x(int64_t token) const { return op.qkvz + index(token) * op.cache.shape.projected(); }
  const float* ba(int64_t token) const { return op.ba + index(token) * 2 * op.cache.shape.group; }
  float* out(int64_t token) const { return op.out + index(token) * op.cache.shape.group * op.cache.shape.value_dim; }
};

PDSPEC_INLINE int highest_bit(uint64_t mask) { return 63 - __builtin_clzll(mask); }

// Prepares each node from its ancestors' inputs, and leaves its own in the record for commit_state.
inline void prepare_tree(const HeadTokens& tokens, Range tree, const HeadState& state) {
  const StateShape& shape = state.shape;
  const int64_t channels = shape.channels();
  for (int64_t node = 0; node < tree.size(); ++node) {
    const int64_t token = tree.begin + node;
    const float* inputs[kLargestConv];
    uint64_t path = tokens.op.masks[token];
    int64_t in_window = shape.conv_size - 1;
    for (int64_t i = shape.conv_size - 1; i >= 0; --i) {
      if (path) {
        inputs[i] = tokens.x(tree.begin + highest_bit(path));
        path ^= uint64_t(1) << highest_bit(path);
      } else {
        inputs[i] = state.window + --in_window * channels;
      }
    }
    float* prepared = state.prepared + node * shape.node_floats();
    prepare_token(shape, tokens.op.weights, tokens.head, inputs, tokens.ba(token), prepared);
    state.record.write(shape.node_at(state.layer, node), channels, tokens.x(token));
    state.record.write(shape.node_at(state.layer, node) + channels, 2 * shape.group, tokens.ba(token));
  }
}

// Each node goes on from its parent's matrix, in scratch. A last child overwrites its parent's, which stays in cache.
inline void run_tree(const HeadTokens& tokens, Range tree, const HeadState& state) {
  const StateShape& shape = state.shape;
  prepare_tree(tokens, tree, state);
  int parents[kMostNodes] = {}, last_children[kMostNodes] = {}, places[kMostNodes] = {};
  for (int node = 1; node < tree.size(); ++node) {
    parents[node] = highest_bit(tokens.op.masks[tree.begin + node] ^ uint64_t(1) << node);
    last_children[parents[node]] = node;
  }
  const int spare_place = int(shape.nodes) - 1;  // for leaves, which nothing reads
  for (int node = 1, used = 1; node < tree.size(); ++node) {
    if (last_children[parents[node]] == node) {
      places[node] = places[parents[node]];
    } else {
      places[node] = last_children[node] ? used++ : spare_place;
    }
  }

  const auto find_rows = [&](int node, MatrixRows& rows) {
    float* matrix = state.spare() + places[node] * shape.matrix_floats();
    for (int64_t row = 0; row < shape.key_dim; ++row) rows.at[row] = matrix + row * shape.value_dim;
  };
  for (int64_t member = 0; member < shape.group; ++member)
    for (int node = 0; node < tree.size(); ++node) {
      MatrixRows from, to;
      node ? find_rows(parents[node], from) : state.record.find_rows(state.layer, member, from);
      find_rows(node, to);
      const DeltaToken token(shape, state.prepared + node * shape.node_floats(), member);
      update_matrix(shape, token, from, to, tokens.out(tree.begin + node) + member * shape.value_dim);
    }
}

inline void delta_net(const DeltaNet& op, Range run, int64_t head, float* scratch) {
  const StateShape& shape = op.cache.shape;
  const HeadTokens tokens{op, head};
  const int64_t req_index = op.req_indices[run.begin];
  if (!op.cache.pages[req_index * op.cache.pages_each]) {
    for (int64_t token = run.begin; token < run.end; ++token)
      __builtin_memset(tokens.out(token), 0, shape.group * shape.value_dim * sizeof(float));
    return;
  }

  const int num_draft_tokens = highest_bit(op.masks[run.end - 1]);
  const bool waits = num_draft_tokens || op.cache.tentative[req_index];
  const Range tree{waits ? run.end - 1 - num_draft_tokens : run.end, run.end};
  const HeadState state(op.cache, req_index, op.layer, head, scratch);
  for (int64_t token = run.begin; token < tree.begin; ++token)
    state.take(op.weights, head, tokens.x(token), tokens.ba(token), op.prefixes[token], tokens.out(token));
  if (run.begin < tree.begin) state.store_window();
  if (waits) run_tree(tokens, tree, state);

  for (int64_t token = run.begin; token < run.end; ++token)
    for (int64_t first = 0; first < shape.group * shape.value_dim; first += shape.value_dim)
      gated_norm(op.weights, tokens.x(token) + shape.channels() + first, shape.value_dim, tokens.out(token) + first);
}

inline void commit_state(const CommitStates& op, int64_t request, int64_t layer, int64_t head, float* scratch) {
  const StateShape& shape = op.cache.shape;
  const HeadState state(op.cache, op.req_indices[request], layer, head, scratch);
  float* inputs = state.spare();
  for (int64_t depth = 0; depth <= op.depth[request]; ++depth) {
    state.record.read(shape.node_at(layer, op.path[request * op.width + depth]), shape.node_floats(), inputs);
    const int64_t position = op.roots[request] + depth;
    state.take(op.weights, layer * shape.key_heads + head, inputs, inputs + shape.channels(), position, nullptr);
  }
  state.store_window();
}

}  // namespace
}  // namespace pdspec
