#include "trie.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace pdspec {

Trie::Trie(int64_t capacity, int depth) : capacity_(capacity), depth_(depth) {
  if (depth < 1 || capacity < depth || capacity > INT32_MAX)
    throw std::invalid_argument("a trie's capacity must be at least its depth, and under 2^31");
  clear();
}

void Trie::clear() {
  nodes_ = std::vector<Node>();
  nodes_.reserve(capacity_ + 1);  // address space only, until it is used
  nodes_.push_back({});
  buckets_ = std::vector<Id>();
  buckets_.reserve(capacity_ + 1);
  buckets_.assign(1, kRoot);
  hash_mask_ = 0;
}

size_t Trie::bucket(Id parent, int32_t token) const {
  const uint64_t mixed = (uint64_t{parent} * 0xd6e8feb86659fd93u + uint32_t(token)) * 0x9e3779b97f4a7c15u;
  const size_t index = (mixed >> 32) & hash_mask_;
  return index < buckets_.size() ? index : index & (hash_mask_ >> 1);  // a bucket that has not split off yet
}

Trie::Id Trie::child(Id parent, int32_t token) const {
  // Most nodes have one child, which lies next to them in memory. The table would cost two cache misses.
  const Id latest = nodes_[parent].first_child;
  if (!latest || nodes_[latest].token == token) return latest;
  if (!nodes_[latest].next_sibling) return kRoot;
  Id id = buckets_[bucket(parent, token)];
  while (id && (nodes_[id].parent != parent || nodes_[id].token != token)) id = nodes_[id].same_bucket;
  return id;
}

Trie::Id Trie::find(const int32_t* begin, const int32_t* end, int32_t tenant) const {
  Id id = kRoot;
  if (tenant) {
    id = child(kRoot, -tenant);
    if (!id) return kRoot;
  }
  for (; begin != end; ++begin) {
    id = child(id, *begin);
    if (!id) break;
  }
  return id;
}

void Trie::frequent_children(Id parent, int limit, std::vector<Id>& ids) const {
  ids.clear();
  uint32_t unseen = nodes_[parent].continuations;  // the counts of the children that are still to come
  Id id = nodes_[parent].first_child;
  for (int tried = 0; id && tried < kRecentChildren; ++tried, id = nodes_[id].next_sibling) {
    if (int(ids.size()) == limit && (!limit || count(ids.back()) >= unseen)) return;
    unseen -= count(id);
    auto place = ids.end();
    while (place != ids.begin() && count(place[-1]) < count(id)) --place;
    ids.insert(place, id);
    if (int(ids.size()) > limit) ids.pop_back();
  }
}

void Trie::insert(const Tokens& tokens, int64_t num_counted, int32_t tenant, int64_t first, int64_t end) {
  const int64_t length = int64_t(tokens.size());
  for (int64_t start = first; start < end; ++start) {
    // The path stays out of the ring while it is walked, so that it cannot evict itself.
    Id at = kRoot;
    const int64_t path_start = tenant ? start - 1 : start;  // a tenant's path begins with the tenant's own node
    for (int64_t i = path_start; i < std::min(length, start + depth_); ++i) {
      const Id parent = at;
      const int32_t token = i < start ? -tenant : tokens[i];
      at = child(parent, token);
      if (at) {
        leave_ring(at);
      } else {
        at = add(parent, token);
      }
      if (i < num_counted && nodes_[at].count > 0) continue;
      if (nodes_[at].count > 0) leave_siblings(at);
      enter_siblings(at);
      if (nodes_[at].count == 0 || nodes_[parent].continuations < INT32_MAX) {
        ++nodes_[at].count;
        ++nodes_[parent].continuations;
      }
    }
    for (; at; at = nodes_[at].parent) enter_ring(at);
  }
}

Trie::Id Trie::add(Id parent, int32_t token) {
  Id id;
  if (size() == capacity_) {
    id = evict();
  } else {
    if (nodes_.size() > buckets_.size()) split_bucket();
    id = Id(nodes_.size());
    nodes_.emplace_back();
  }
  Id& first = buckets_[bucket(parent, token)];
  nodes_[id] = {token, 0, 0, parent, first, kRoot, kRoot, kRoot, kRoot, kRoot};
  first = id;
  return id;
}

Trie::Id Trie::evict() {
  const Id id = nodes_[kRoot].newer;
  const Node& node = nodes_[id];
  leave_ring(id);
  leave_siblings(id);
  nodes_[node.parent].continuations -= node.count;
  Id* link = &buckets_[bucket(node.parent, node.token)];
  while (*link != id) link = &nodes_[*link].same_bucket;
  *link = node.same_bucket;
  return id;
}

void Trie::split_bucket() {
  const size_t added = buckets_.size();
  if (added > hash_mask_) hash_mask_ = 2 * hash_mask_ + 1;
  buckets_.push_back(kRoot);
  Id id = std::exchange(buckets_[added & (hash_mask_ >> 1)], kRoot);
  while (id) {
    Id& first = buckets_[bucket(nodes_[id].parent, nodes_[id].token)];
    const Id next = std::exchange(nodes_[id].same_bucket, first);
    first = id;
    id = next;
  }
}

void Trie::enter_siblings(Id id) {
  Id& first = nodes_[nodes_[id].parent].first_child;
  nodes_[id].previous_sibling = kRoot;
  nodes_[id].next_sibling = first;
  if (first) nodes_[first].previous_sibling = id;
  first = id;
}

void Trie::leave_siblings(Id id) {
  const Id previous = nodes_[id].previous_sibling;
  const Id next = nodes_[id].next_sibling;
  if (previous) {
    nodes_[previous].next_sibling = next;
  } else {
    nodes_[nodes_[id].parent].first_child = next;
  }
  if (next) nodes_[next].previous_sibling = previous;
}

void Trie::enter_ring(Id id) {
  const Id newest = nodes_[kRoot].older;
  nodes_[id].older = newest;
  nodes_[id].newer = kRoot;
  nodes_[newest].newer = id;
  nodes_[kRoot].older = id;
}

void Trie::leave_ring(Id id) {
  nodes_[nodes_[id].newer].older = nodes_[id].older;
  nodes_[nodes_[id].older].newer = nodes_[id].newer;
}

}  // namespace pdspec
