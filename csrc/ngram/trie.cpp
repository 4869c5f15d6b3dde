#include "trie.h"

#include <algorithm>
#include <stdexcept>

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
  buckets_ = std::vector<Id>(1024, kRoot);
}

size_t Trie::bucket(Id parent, int32_t token) const {
  return ((uint64_t{parent} << 32 | uint32_t(token)) * 0x9e3779b97f4a7c15u) >> (64 - __builtin_ctzll(buckets_.size()));
}

Trie::Id Trie::child(Id parent, int32_t token) const {
  Id id = buckets_[bucket(parent, token)];
  while (id && (nodes_[id].parent != parent || nodes_[id].token != token)) id = nodes_[id].same_bucket;
  return id;
}

Trie::Id Trie::find(const int32_t* begin, const int32_t* end, int32_t tenant) const {
  Id id = kRoot;
  if (tenant && !(id = child(kRoot, -tenant))) return kRoot;
  for (; begin != end; ++begin)
    if (!(id = child(id, *begin))) break;
  return id;
}

std::vector<Trie::Id> Trie::frequent_children(Id parent, int limit) const {
  std::vector<Id> ids;
  for (Id id = nodes_[parent].first_child; id && ids.size() < kRecentChildren; id = nodes_[id].next_sibling)
    ids.push_back(id);
  std::stable_sort(ids.begin(), ids.end(), [&](Id a, Id b) { return count(a) > count(b); });
  ids.resize(std::min<size_t>(ids.size(), limit));
  return ids;
}

void Trie::insert(const Tokens& tokens, int64_t known, int32_t tenant) {
  const int64_t length = int64_t(tokens.size());
  for (int64_t start = std::max<int64_t>(0, known - depth_ + 1); known < length && start < length; ++start) {
    // The path stays out of the ring while it is walked, so that it cannot evict itself.
    Id at = kRoot;
    for (int64_t i = start - (tenant != 0); i < std::min(length, start + depth_); ++i) {
      const Id parent = at;
      const int32_t token = i < start ? -tenant : tokens[i];
      at = child(parent, token);
      at ? leave_ring(at) : void(at = add(parent, token));
      if (i < known && nodes_[at].count > 0) continue;
      if (nodes_[at].count > 0) leave_siblings(at);
      lead_siblings(at);
      if (nodes_[at].count == 0 || nodes_[parent].continuations < INT32_MAX)
        ++nodes_[at].count, ++nodes_[parent].continuations;
    }
    for (; at; at = nodes_[at].parent) enter_ring(at);
  }
}

Trie::Id Trie::add(Id parent, int32_t token) {
  Id id;
  if (size() == capacity_) {
    id = evict();
  } else {
    if (nodes_.size() > buckets_.size()) grow_buckets();
    id = Id(nodes_.size());
    nodes_.emplace_back();
  }
  Id& first = buckets_[bucket(parent, token)];
  nodes_[id] = {token, 0, 0, parent, first, kRoot, kRoot, kRoot, kRoot, kRoot};
  return first = id;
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

void Trie::grow_buckets() {
  buckets_.assign(2 * buckets_.size(), kRoot);
  for (Id id = 1; id < nodes_.size(); ++id) {
    Id& first = buckets_[bucket(nodes_[id].parent, nodes_[id].token)];
    nodes_[id].same_bucket = first;
    first = id;
  }
}

void Trie::lead_siblings(Id id) {
  Id& first = nodes_[nodes_[id].parent].first_child;
  nodes_[id].previous_sibling = kRoot;
  nodes_[id].next_sibling = first;
  if (first) nodes_[first].previous_sibling = id;
  first = id;
}

void Trie::leave_siblings(Id id) {
  const Id previous = nodes_[id].previous_sibling, next = nodes_[id].next_sibling;
  (previous ? nodes_[previous].next_sibling : nodes_[nodes_[id].parent].first_child) = next;
  if (next) nodes_[next].previous_sibling = previous;
}

void Trie::enter_ring(Id id) {
  const Id newest = nodes_[kRoot].older;
  nodes_[id].older = newest;
  nodes_[id].newer = kRoot;
  nodes_[newest].newer = nodes_[kRoot].older = id;
}

void Trie::leave_ring(Id id) {
  nodes_[nodes_[id].newer].older = nodes_[id].older;
  nodes_[nodes_[id].older].newer = nodes_[id].newer;
}

}  // namespace pdspec
