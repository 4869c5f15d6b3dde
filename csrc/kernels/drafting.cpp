#include "drafting.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "places.h"

namespace pdspec {
namespace {

// Puts the columns of the `count` best scores first in `order`. Ties go to the lower column.
void rank_columns(const float* scores, int64_t count, std::vector<int64_t>& order) {
  const auto score_of = [&](int64_t column) { return std::isnan(scores[column]) ? -INFINITY : scores[column]; };
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](int64_t first, int64_t second) {
    return score_of(first) == score_of(second) ? first < second : score_of(first) > score_of(second);
  });
}

}  // namespace

void lay_out_draft_extend(const RequestStates& states, const ScheduledBatch& batch, const Accepted& accepted,
                          const int64_t* root_indices, int64_t num_tokens, int64_t width, int64_t* out,
                          int64_t* last_indices) {
  const auto count_of = [&](int64_t entry) { return batch.num_scheduled_tokens[entry] + accepted.depth[entry]; };
  for (int64_t entry = 0, end = 0; entry < batch.requests; ++entry) {
    end += count_of(entry);
    last_indices[entry] = end - 1;
  }

  spread(states, batch, num_tokens, count_of, [&](int64_t place, int64_t entry, int64_t offset, int64_t req_index) {
    const int64_t position = std::max<int64_t>(states.lengths[req_index] - count_of(entry) + offset, 0);
    const int64_t past_root = offset + 1 - batch.num_scheduled_tokens[entry];
    const int64_t node = accepted.path[entry * width + std::max<int64_t>(past_root, 0)];
    const int64_t target_index = root_indices[entry] + std::min<int64_t>(past_root, 0) + node;
    const int64_t token = states.tokens[req_index * states.slots + position + 1];
    const int64_t slot = slot_of(states, req_index, position);
    const int64_t fields[] = {token, position, slot, req_index, position, 1, target_index};
    for (int field = 0; field < 7; ++field) out[field * num_tokens + place] = fields[field];
  });
}

void children(const int64_t* numbers, const float* beam_scores, const float* logprobs, int64_t nodes, int64_t k,
              float* scores, int64_t* parents) {
  for (int64_t child = 0; child < nodes * k; ++child) {
    const float clamped = std::clamp(logprobs[child], std::numeric_limits<float>::lowest(), 0.f);
    scores[child] = beam_scores[child / k] + (std::isnan(logprobs[child]) ? -INFINITY : clamped);
    parents[child] = numbers[child / k];
  }
}

void top(const float* scores, int64_t rows, int64_t width, int64_t count, float* best_scores, int64_t* columns) {
  std::vector<int64_t> order(width);
  for (int64_t row = 0; row < rows; ++row) {
    rank_columns(scores + row * width, count, order);
    for (int64_t place = 0; place < count; ++place) {
      *best_scores++ = scores[row * width + order[place]];
      *columns++ = order[place];
    }
  }
}

void follow(const RequestStates& states, const Level& level, int64_t* out, float* settings) {
  const int64_t k = level.k;
  const int64_t num_tokens = level.requests * k;
  for (int64_t place = 0; place < num_tokens; ++place) {
    const int64_t entry = place / k;
    const int64_t req_index = level.req_indices[entry];
    const int64_t length = states.lengths[req_index];
    const int64_t column = level.columns[place];
    const int64_t parent = entry * level.beam_width + column / k;
    const int64_t scratch = (level.depth - 1) * k + place % k;
    const int64_t prefix = length + level.draft_slots_ahead;
    const int64_t fields[] = {
        level.tokens[entry * level.beam_width * k + column],
        prefix + level.depth - 1,
        slot_of(states, req_index, prefix + scratch),
        req_index,
        prefix,
        level.beam_masks[parent] | int64_t(uint64_t{1} << scratch),
        level.first_number + column,
        parent,
        states.seeds[req_index],
        length + level.depth + 1,
    };
    for (int field = 0; field < 10; ++field) out[field * num_tokens + place] = fields[field];

    const float* own = states.settings + 4 * req_index;
    const float unfiltered[] = {own[0], 0, 1, 0};
    std::copy_n(level.filters ? own : unfiltered, 4, settings + 4 * place);
  }
}

void build_trees(const Candidates& candidates, int64_t num_draft_tokens, int64_t* trees, float* accept_probs) {
  const int64_t nodes = 1 + num_draft_tokens;
  const int64_t field_size = candidates.requests * nodes;
  std::vector<int64_t> order(candidates.width);
  std::vector<int64_t> node_of_number(1 + candidates.width);
  for (int64_t entry = 0; entry < candidates.requests; ++entry) {
    const int64_t first = entry * candidates.width;
    int64_t* tokens = trees + entry * nodes;
    int64_t* parents = tokens + field_size;
    int64_t* depths = parents + field_size;
    int64_t* masks = depths + field_size;
    tokens[0] = parents[0] = depths[0] = 0;
    masks[0] = 1;

    // No child's score is above its parent's, so parents come first.
    rank_columns(candidates.scores + first, num_draft_tokens, order);
    std::fill(node_of_number.begin(), node_of_number.end(), 0);
    for (int64_t node = 1; node < nodes; ++node) {
      const int64_t column = order[node - 1];
      const int64_t parent = node_of_number[candidates.parents[first + column]];
      node_of_number[column + 1] = node;
      tokens[node] = candidates.tokens[first + column];
      parents[node] = parent;
      depths[node] = depths[parent] + 1;
      masks[node] = masks[parent] | int64_t(uint64_t{1} << node);
      *accept_probs++ = std::exp(candidates.scores[first + column]);
    }
  }
}

}  // namespace pdspec
