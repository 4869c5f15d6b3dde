// Where attention cuts a token's keys into parts.
//
// The keys that a token sees are numbered from 0 in the order of its own sequence, whichever slots hold them. Part p
// has the keys numbered from p * kKeysPerPart. The cuts therefore follow from the token's sequence alone: not from its
// batch, its chunk, the tree around it or the number of threads.
#pragma once

#include "scalar.h"

namespace pdspec {
namespace {

// Changing it changes the last bits of every longer context.
constexpr int64_t kKeysPerPart = 1024;
static_assert(kKeysPerPart % kWidestPanel == 0, "a key must have the same lane in any part");

// A mask can put a key up to 63 slots past its number.
constexpr int64_t kSlotsPerPart = kKeysPerPart + 64;

// The numbers of the keys that a token attends to.
PDSPEC_INLINE Range keys_of(const Attention& op, int64_t token) {
  const int64_t end = op.prefixes[token] + __builtin_popcountll(op.masks[token]);
  return {op.window ? most(0, end - op.window) : 0, end};
}

PDSPEC_INLINE uint64_t without_lowest(uint64_t bits, int64_t count) {
  for (; count > 0 && bits; --count) bits &= bits - 1;
  return bits;
}

// One token's keys within one part.
struct TokenPart {
  Range keys;
  int64_t prefix;
  uint64_t mask;  // the token's, without the bits of keys outside `keys`

  PDSPEC_INLINE TokenPart(const Attention& op, int64_t token, int64_t part) : prefix(op.prefixes[token]) {
    const Range all = keys_of(op, token);
    keys.begin = most(all.begin, part * kKeysPerPart);
    keys.end = least(all.end, (part + 1) * kKeysPerPart);
    const uint64_t from_begin = without_lowest(op.masks[token], keys.begin - prefix);
    const uint64_t from_end = without_lowest(op.masks[token], keys.end - prefix);
    mask = from_begin & ~from_end;
  }

  PDSPEC_INLINE bool empty() const { return keys.begin >= keys.end; }
  PDSPEC_INLINE int64_t slots_end() const { return mask ? prefix + 64 - __builtin_clzll(mask) : keys.end; }
};

}  // namespace
}  // namespace pdspec
