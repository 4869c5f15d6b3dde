// Counts every n-gram up to a fixed depth, in a fixed number of nodes. Not thread-safe: see Corpus.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace pdspec {

using Tokens = std::vector<int32_t>;

class Trie {
 public:
  using Id = uint32_t;
  static constexpr Id kRoot = 0;  // no link leads to the root, so this also stands for "none"

  Trie(int64_t capacity, int depth);

  // Counts the n-grams that start in [first, end), and end at or after tokens[num_counted]. Those that end before it
  // were counted by an earlier call. A tenant other than 0 has a subtree to itself, under the token -tenant, so its
  // depth needs one more node.
  void insert(const Tokens& tokens, int64_t num_counted, int32_t tenant, int64_t first, int64_t end);
  void clear();

  int64_t size() const { return int64_t(nodes_.size()) - 1; }
  Id child(Id parent, int32_t token) const;
  Id find(const int32_t* begin, const int32_t* end, int32_t tenant = 0) const;
  int32_t token(Id id) const { return nodes_[id].token; }
  uint32_t count(Id id) const { return nodes_[id].count; }
  uint32_t continuations(Id id) const { return nodes_[id].continuations; }

  // The `limit` most frequent among a node's kRecentChildren latest children. The later one wins a tie.
  void frequent_children(Id parent, int limit, std::vector<Id>& ids) const;
  static constexpr int kRecentChildren = 64;

 private:
  struct Node {
    int32_t token;
    uint32_t count, continuations;  // the second is the sum of the children's counts
    Id parent, same_bucket;
    Id first_child, previous_sibling, next_sibling;  // latest first
    // The recency ring, through the root. A parent is always newer than its children, so the oldest node is a leaf.
    Id newer, older;
  };

  Id add(Id parent, int32_t token);
  Id evict();
  void split_bucket();
  size_t bucket(Id parent, int32_t token) const;
  void enter_siblings(Id id);
  void leave_siblings(Id id);
  void enter_ring(Id id);
  void leave_ring(Id id);

  int64_t capacity_;
  int depth_;
  std::vector<Node> nodes_;
  // Linear hashing: the table grows by one bucket at a time, so no insert stops to rehash millions of nodes.
  std::vector<Id> buckets_;
  size_t hash_mask_;  // one less than the least power of two that is not under the number of buckets
};

}  // namespace pdspec
