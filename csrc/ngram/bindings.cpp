// pdspec._ngram. Arguments are converted first; the work then runs without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "corpus.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace pdspec;

namespace {

using Columns = std::tuple<Tokens, std::vector<int32_t>, std::vector<float>>;

std::vector<Columns> match(Corpus& corpus, const std::vector<Tokens>& contexts, int min_window, int max_window,
                           int min_breadth, int max_breadth, bool breadth_first, int guesses,
                           const std::vector<int32_t>& tenants) {
  std::vector<Columns> trees;
  for (const auto& tree :
       corpus.match(contexts, {min_window, max_window, min_breadth, max_breadth, breadth_first, guesses}, tenants)) {
    auto& [tokens, parents, chances] = trees.emplace_back();
    for (const Guess& guess : tree) {
      tokens.push_back(guess.token);
      parents.push_back(guess.parent);
      chances.push_back(guess.chance);
    }
  }
  return trees;
}

}  // namespace

NB_MODULE(_ngram, m) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Corpus>(m, "Corpus")
      .def(nb::init<int64_t, int>(), "capacity"_a, "depth"_a)
      .def("insert", &Corpus::insert, "tokens"_a, "known"_a = 0, "tenant"_a = 0)
      .def("synchronize", &Corpus::synchronize, Unlocked())
      .def("reset", &Corpus::reset, Unlocked())
      .def("size", &Corpus::size, Unlocked())
      .def("count", &Corpus::count, Unlocked())
      .def("match", &match, "contexts"_a, "min_window"_a, "max_window"_a, "min_breadth"_a, "max_breadth"_a,
           "breadth_first"_a, "guesses"_a, "tenants"_a = std::vector<int32_t>(), Unlocked());
}
