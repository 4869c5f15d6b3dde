#include "indexing.h"

#include <algorithm>
#include <cmath>

#include "places.h"

namespace pdspec {

void lay_out(const RequestStates& states, const ScheduledBatch& batch, int64_t num_tokens, int64_t width,
             int64_t* forward_batch, int64_t* root_indices) {
  const auto count_of = [&](int64_t entry) {
    return batch.num_scheduled_tokens[entry] + batch.num_draft_tokens[entry];
  };
  for (int64_t entry = 0, start = 0; entry < batch.requests; start += count_of(entry++))
    root_indices[entry] = start + batch.num_scheduled_tokens[entry] - 1;

  spread(states, batch, num_tokens, count_of, [&](int64_t place, int64_t entry, int64_t offset, int64_t req_index) {
    const int64_t index = states.lengths[req_index] + offset;
    const int64_t node = width > 1 ? std::max<int64_t>(offset + 1 - batch.num_scheduled_tokens[entry], 0) : 0;
    const int64_t prefix = index - node;
    const int64_t at = req_index * states.nodes + node;
    const int64_t token = node ? states.trees.tokens[at] : states.tokens[req_index * states.slots + prefix];
    const int64_t position = prefix + (node ? states.trees.depths[at] : 0);
    const int64_t mask = node ? states.trees.masks[at] : 1;
    const int64_t fields[] = {token, position, slot_of(states, req_index, index), req_index, prefix, mask};
    for (int field = 0; field < 6; ++field) forward_batch[field * num_tokens + place] = fields[field];
  });
}

void lay_out_nodes(const RequestStates& states, const ScheduledBatch& batch, const int64_t* root_indices,
                   const int64_t* positions, const Nodes& out) {
  const auto count_of = [&](int64_t entry) { return 1 + batch.num_draft_tokens[entry]; };
  for (int64_t entry = 0, start = 0; entry < batch.requests; start += count_of(entry++)) {
    for (int64_t node = 0; node < out.width; ++node)
      out.places[entry * out.width + node] = std::min(start + node, out.count - 1);
    out.roots[entry] = states.lengths[batch.req_indices[entry]] + batch.num_scheduled_tokens[entry] - 1;
  }

  spread(states, batch, out.count, count_of, [&](int64_t place, int64_t entry, int64_t node, int64_t req_index) {
    const int64_t index = root_indices[entry] + node;
    const int64_t fields[] = {
        index, req_index, node, batch.masked[entry], states.seeds[req_index], positions[index] + 1};
    for (int field = 0; field < 6; ++field) out.by_node[field * out.count + place] = fields[field];
    std::copy_n(states.settings + 4 * req_index, 4, out.settings + 4 * place);
  });
}

void accept(const Trees& trees, const int64_t* num_draft_tokens, const int64_t* samples, int64_t requests,
            int64_t width, const Accepted& out) {
  for (int64_t entry = 0; entry < requests; ++entry) {
    const int64_t root = entry * width;
    uint64_t rejected = 0;
    int64_t last = root;
    for (int64_t node = 1; node <= std::min(num_draft_tokens[entry], width - 1); ++node) {
      const int64_t at = root + node;
      rejected |= uint64_t{trees.tokens[at] != samples[root + trees.parents[at]]} << node;
      if (!(trees.masks[at] & rejected) && trees.depths[at] > trees.depths[last]) last = at;
    }
    out.depth[entry] = trees.depths[last];
    int64_t* path = out.path + root;
    for (const bool on_path : {true, false})
      for (int64_t node = 0; node < width; ++node)
        if (bool(trees.masks[last] >> node & 1) == on_path) *path++ = node;
  }
}

void commit(const RequestStates& states, const ScheduledBatch& batch, const Nodes& nodes, const Accepted& accepted,
            const int64_t* samples, const float* peaks, int64_t broken, const Committed& out) {
  const int64_t width = nodes.width;
  for (int64_t entry = 0; entry < batch.requests; ++entry) {
    const int64_t req_index = batch.req_indices[entry];
    const int64_t root = nodes.roots[entry];
    const int64_t* path = accepted.path + entry * width;
    int64_t* results = out.results + entry * (1 + width);
    results[0] = accepted.depth[entry];
    states.lengths[req_index] = root + 1 + accepted.depth[entry];

    for (int64_t depth = 0; depth < width; ++depth) {
      const int64_t place = nodes.places[entry * width + path[depth]];
      out.places[entry * width + depth] = place;
      out.tokens[entry * width + depth] = samples[place];
      results[1 + depth] = std::isfinite(peaks[place]) ? samples[place] : broken;
      if (batch.samples[entry]) states.tokens[req_index * states.slots + root + 1 + depth] = int32_t(samples[place]);
    }
    for (int64_t depth = 1; depth < width; ++depth) {
      const int64_t node = depth <= accepted.depth[entry] ? path[depth] : depth;
      const int64_t copy = entry * (width - 1) + depth - 1;
      out.sources[copy] = slot_of(states, req_index, root + node);
      out.destinations[copy] = slot_of(states, req_index, root + depth);
    }
  }
}

}  // namespace pdspec
