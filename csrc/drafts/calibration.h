// Learns what a drafter's confidence is worth, from the tokens that the target goes on to choose.
#pragma once

#include <array>

#include "tree.h"

namespace pdspec {

// How often a draft token is right when its parent is, by how sure the drafter was and how deep the token is.
// A draft token need not be verified to be judged, so this learns even while the budget verifies nothing.
class Calibration {
 public:
  // The same tree in the same order, with corrected acceptance probabilities. No token rises above its parent.
  Tree apply(const Tree& tree) const;
  // The target chose these `count` tokens after the tree's root.
  void observe(const Tree& tree, const int64_t* committed, int count);

 private:
  static constexpr int kBins = 12;

  struct Bin {
    float seen = 0.f;
    float surprise = 0.f;  // hits, less those that the drafter expected
  };

  // All the bins of the root's children, or of deeper tokens.
  struct Total {
    float claimed = 0.f;
    float hits = 0.f;
  };

  static int bin(float given, int parent);

  std::array<Bin, 2 * kBins> bins_;  // the root's children, then deeper tokens
  std::array<Total, 2> totals_;
};

}  // namespace pdspec
