// Where a request's tokens lie: in the pool, and in a batch.
#pragma once

#include "indexing.h"

namespace pdspec {

inline int64_t slot_of(const RequestStates& states, int64_t req_index, int64_t index) {
  const int64_t page = states.page_table[req_index * states.pages + index / states.page_size];
  return page * states.page_size + index % states.page_size;
}

// Calls body(place, entry, offset, request index) for each of `total` places: the entries' runs, and then padding.
template <class Count, class Body>
void spread(const RequestStates& states, const ScheduledBatch& batch, int64_t total, Count count_of, Body body) {
  int64_t place = 0;
  for (int64_t entry = 0; entry < batch.requests; ++entry)
    for (int64_t offset = 0; offset < count_of(entry) && place < total; ++offset)
      body(place++, entry, offset, batch.req_indices[entry]);
  while (place < total) body(place++, batch.requests - 1, 0, states.padding_index);
}

}  // namespace pdspec
