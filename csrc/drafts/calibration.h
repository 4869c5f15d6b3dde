// Learns what a drafter's confidence is worth, from the tokens that the target goes on to choose.
#pragma once

#include <array>

#include "tree.h"

namespace pdspec {

// For a guess whose parent is right: how often it is right too, by how sure the drafter was and how deep it is.
// A guess need not be verified to be judged, so this learns even while the budget verifies nothing.
class Calibration {
 public:
  // The same guesses in the same order, with corrected chances. No guess rises above its parent.
  Tree apply(const Tree& tree) const;
  // The target chose these `count` tokens after the tree's root.
  void observe(const Tree& tree, const int64_t* committed, int count);

 private:
  static constexpr int kBins = 12;

  struct Bin {
    float seen = 0.f;
    float surprise = 0.f;  // hits, less those that the drafter expected
  };

  static int bin(float given, int parent);

  std::array<Bin, 2 * kBins> bins_;  // first guesses, then deeper ones
};

}  // namespace pdspec
