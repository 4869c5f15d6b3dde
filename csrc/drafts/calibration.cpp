#include "calibration.h"

#include <algorithm>

namespace pdspec {
namespace {

constexpr float kPriorWeight = 6.f;       // a bin's prior counts as this many sightings
constexpr float kPriorHits = 2.f;         // the drafter's own word counts as this many hits in a total
constexpr float kFade = 1.f - 1.f / 400;  // so a bin remembers about 400 sightings

}  // namespace

int Calibration::bin(float given, int parent) {
  const int level = given < 1.f ? int(given * kBins) : kBins - 1;
  return parent ? kBins + level : level;
}

Tree Calibration::apply(const Tree& tree) const {
  Tree corrected = tree;
  for (size_t i = 0; i < tree.size(); ++i) {
    const int parent = tree[i].parent;
    const float claimed = given_parent(tree, tree[i]);
    const Bin& own = bins_[bin(claimed, parent)];
    // A bin that has seen little is taken to be as overconfident as the others together.
    const Total& total = totals_[parent != 0];
    const float worth = std::min((total.hits + kPriorHits) / (total.claimed + kPriorHits), 1.f);
    const float surprise = own.surprise + kPriorWeight * claimed * (worth - 1.f);
    const float given = std::clamp(claimed + surprise / (own.seen + kPriorWeight), 0.f, 1.f);
    corrected[i].accept_prob = parent ? corrected[parent - 1].accept_prob * given : given;
  }
  return corrected;
}

void Calibration::observe(const Tree& tree, const int64_t* committed, int count) {
  int node = 0;  // on the path that the target took
  for (int depth = 0; depth < count; ++depth) {
    const int taken = find_child(tree, int(tree.size()), node, int32_t(committed[depth]));
    for (int i = node; i < int(tree.size()); ++i) {
      if (tree[i].parent != node) continue;
      const float claimed = given_parent(tree, tree[i]);
      Bin& own = bins_[bin(claimed, node)];
      const float hit = i + 1 == taken ? 1.f : 0.f;
      own.seen = own.seen * kFade + 1.f;
      own.surprise = own.surprise * kFade + hit - claimed;
      Total& total = totals_[node != 0];
      total.claimed = total.claimed * kFade + claimed;
      total.hits = total.hits * kFade + hit;
    }
    if (!taken) return;
    node = taken;
  }
}

}  // namespace pdspec
