// pdspec._drafts: the host's part in speculation, for a whole batch in one call. pdspec/_drafts.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "../ngram/corpus.h"
#include "calibration.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace pdspec;

namespace {

constexpr int kMostGuesses = 63;  // a tree mask is one machine word

template <typename T, int Dims>
using In = nb::ndarray<const T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;
using Longs = In<int64_t, 1>;       // [requests], unless it is said to be by seat
using TokenRows = In<int64_t, 2>;   // [requests, width]
using Counters = nb::ndarray<int64_t, nb::shape<-1, kMostGuesses>, nb::c_contig, nb::device::cpu>;
template <typename T>
using Out = nb::ndarray<nb::numpy, T>;

template <typename T>
Out<T> zeros(std::initializer_list<size_t> shape) {
  size_t size = 1;
  for (size_t each : shape) size *= each;
  T* data = new T[size + 1]();
  return Out<T>(data, shape, nb::capsule(data, [](void* owned) noexcept { delete[] static_cast<T*>(owned); }));
}

template <typename... Arrays>
size_t requests(const Longs& seats, const Arrays&... others) {
  if (((others.shape(0) != seats.shape(0)) || ...)) throw std::invalid_argument("arrays of different lengths");
  return seats.shape(0);
}

// The tokens that a step committed for one request.
struct Committed {
  const int64_t* tokens;
  int count;

  Committed(const TokenRows& rows, const Longs& counts, size_t request)
      : tokens(rows.data() + request * rows.shape(1)), count(int(std::min<int64_t>(counts(request), rows.shape(1)))) {}
};

using Columns = std::tuple<Tokens, std::vector<int32_t>, std::vector<float>>;

struct Forest {
  std::vector<Tree> trees;

  explicit Forest(size_t seats) : trees(seats) {}
  Tree& operator[](int64_t seat) { return trees.at(seat); }
  const Tree& operator[](int64_t seat) const { return trees.at(seat); }

  Columns get(int64_t seat) const {
    Columns columns;
    auto& [tokens, parents, chances] = columns;
    for (const Guess& guess : (*this)[seat]) {
      tokens.push_back(guess.token);
      parents.push_back(guess.parent);
      chances.push_back(guess.chance);
    }
    return columns;
  }

  template <typename Token>
  void put(int64_t seat, const Token* tokens, const Token* parents, const float* chances, size_t size) {
    if (size > kMostGuesses) throw std::invalid_argument("a tree has at most 63 guesses");
    Tree& tree = (*this)[seat];
    tree.clear();
    for (size_t i = 0; i < size; ++i) {
      if (parents[i] < 0 || size_t(parents[i]) > i) throw std::invalid_argument("parents must come first");
      tree.push_back({int32_t(tokens[i]), int32_t(parents[i]), chances[i] > 0.f ? chances[i] : 0.f});
    }
  }

  void set(int64_t seat, const Tokens& tokens, const Tokens& parents, const std::vector<float>& chances) {
    if (parents.size() != tokens.size() || chances.size() != tokens.size())
      throw std::invalid_argument("a tree needs a parent and a chance for each token");
    put(seat, tokens.data(), parents.data(), chances.data(), tokens.size());
  }

  void assign(Longs seats, Longs sizes, TokenRows tokens, TokenRows parents, In<float, 2> chances) {
    const size_t width = std::min({tokens.shape(1), parents.shape(1), chances.shape(1)});
    for (size_t i = 0; i < requests(seats, sizes, tokens, parents, chances); ++i)
      put(seats(i), tokens.data() + i * tokens.shape(1), parents.data() + i * parents.shape(1),
          chances.data() + i * chances.shape(1), std::min<size_t>(sizes(i), width));
  }

  void copy(const Forest& other, Longs seats) {
    for (size_t i = 0; i < requests(seats); ++i) (*this)[seats(i)] = other[seats(i)];
  }

  Out<int64_t> sizes(Longs seats) const {
    auto out = zeros<int64_t>({requests(seats)});
    for (size_t i = 0; i < requests(seats); ++i) out.data()[i] = int64_t((*this)[seats(i)].size());
    return out;
  }

  Out<float> chances(Longs seats, size_t width) const {
    auto out = zeros<float>({requests(seats), width});
    for (size_t i = 0; i < requests(seats); ++i) {
      const Tree& tree = (*this)[seats(i)];
      float least = 1.f;
      for (size_t j = 0; j < std::min(width, tree.size()); ++j)
        out.data()[i * width + j] = least = std::min(least, tree[j].chance);
    }
    return out;
  }

  Out<int64_t> nodes(Longs seats, Longs guesses) const {
    const auto taken = [&](size_t i) { return std::min<size_t>(guesses(i), (*this)[seats(i)].size()); };
    size_t total = 0;
    for (size_t i = 0; i < requests(seats, guesses); ++i) total += taken(i);
    auto out = zeros<int64_t>({6, total});
    int64_t* column = out.data();
    int64_t depths[1 + kMostGuesses] = {0};
    uint64_t masks[1 + kMostGuesses] = {1};
    for (size_t i = 0; i < requests(seats); ++i) {
      for (size_t node = 1; node <= taken(i); ++node, ++column) {
        const Guess& guess = (*this)[seats(i)][node - 1];
        depths[node] = depths[guess.parent] + 1;
        masks[node] = masks[guess.parent] | uint64_t{1} << node;
        const int64_t fields[] = {seats(i), int64_t(node), guess.token, guess.parent, depths[node], int64_t(masks[node])};
        for (size_t field = 0; field < 6; ++field) column[field * total] = fields[field];
      }
    }
    return out;
  }

  template <typename Function>
  Forest map(const Longs& seats, Function function) const {
    Forest out(trees.size());
    for (size_t i = 0; i < requests(seats); ++i) out[seats(i)] = function((*this)[seats(i)], seats(i));
    return out;
  }

  void count_accepted(Longs seats, Longs guesses, TokenRows tokens, Longs counts, Longs drafters, Counters reached,
                      Counters accepted) const {
    for (size_t i = 0; i < requests(seats, guesses, tokens, counts, drafters); ++i) {
      const size_t drafter = size_t(drafters(i));
      if (drafter >= std::min(reached.shape(0), accepted.shape(0))) throw std::out_of_range("no such drafter");
      const Tree& tree = (*this)[seats(i)];
      const Committed committed(tokens, counts, i);
      const auto verified = tree.begin() + std::min<size_t>(guesses(i), tree.size());
      for (int depth = 0, node = 0; depth < committed.count; ++depth) {
        if (std::none_of(tree.begin(), verified, [&](const Guess& guess) { return guess.parent == node; })) break;
        ++reached(drafter, depth);
        node = find_child(tree, int(guesses(i)), node, int32_t(committed.tokens[depth]));
        if (!node) break;
        ++accepted(drafter, depth);
      }
    }
  }
};

// Greedy and sampled requests are calibrated apart. `sampled` is by seat.
struct Calibrations {
  Calibration own[2];

  Calibration& of(const Longs& sampled, int64_t seat) {
    if (size_t(seat) >= sampled.shape(0)) throw std::out_of_range("no such seat");
    return own[sampled(seat) != 0];
  }

  Forest apply(const Forest& forest, Longs seats, Longs sampled, bool rank) {
    return forest.map(seats, [&](const Tree& tree, int64_t seat) {
      Tree corrected = of(sampled, seat).apply(tree);
      return rank ? ranked(corrected) : corrected;
    });
  }

  void observe(const Forest& forest, Longs seats, Longs sampled, TokenRows tokens, Longs counts) {
    for (size_t i = 0; i < requests(seats, tokens, counts); ++i) {
      const Committed committed(tokens, counts, i);
      of(sampled, seats(i)).observe(forest[seats(i)], committed.tokens, committed.count);
    }
  }
};

// The corpus, and the last tokens of the request in each seat.
struct Ngrams {
  struct Context {
    Tokens tail;
    int32_t tenant = 0;
  };

  Corpus corpus;
  std::vector<Context> contexts;

  Ngrams(int64_t capacity, int depth, size_t seats) : corpus(capacity, depth), contexts(seats) {}

  void keep_tail(int64_t seat, const Tokens& tokens) {
    contexts.at(seat).tail.assign(tokens.end() - std::min<size_t>(tokens.size(), corpus.depth()), tokens.end());
  }

  void open(int64_t seat, Tokens tokens, int32_t tenant, bool urgent) {
    keep_tail(seat, tokens);
    contexts[seat].tenant = tenant;
    std::vector<Lesson> lessons;
    lessons.push_back({std::move(tokens), 0, tenant, true});
    corpus.insert(std::move(lessons), urgent);
  }

  void extend(Longs seats, TokenRows tokens, Longs counts, bool urgent) {
    std::vector<Lesson> lessons;
    lessons.reserve(requests(seats, tokens, counts));
    for (size_t i = 0; i < requests(seats); ++i) {
      const Committed committed(tokens, counts, i);
      if (committed.count <= 0) continue;
      const Context& context = contexts.at(seats(i));
      Lesson& lesson = lessons.emplace_back(Lesson{{}, int64_t(context.tail.size()), context.tenant});
      lesson.tokens.reserve(context.tail.size() + committed.count);
      lesson.tokens = context.tail;
      lesson.tokens.insert(lesson.tokens.end(), committed.tokens, committed.tokens + committed.count);
      keep_tail(seats(i), lesson.tokens);
    }
    if (!lessons.empty()) corpus.insert(std::move(lessons), urgent);
  }

  Forest propose(Longs seats, const Search& search, const Forest* pending, std::optional<Longs> pending_guesses) {
    if (search.guesses > kMostGuesses) throw std::invalid_argument("a tree has at most 63 guesses");
    std::vector<PendingStep> steps;
    steps.reserve(requests(seats));  // so that the queries can point into it
    std::vector<Query> queries;
    for (size_t i = 0; i < requests(seats, pending_guesses.value_or(seats)); ++i) {
      const Context& context = contexts.at(seats(i));
      if (pending) steps.push_back({(*pending)[seats(i)], int(pending_guesses.value()(i))});
      queries.push_back({context.tail, context.tenant, pending ? &steps.back() : nullptr});
    }
    std::vector<Tree> trees;
    {
      nb::gil_scoped_release unlocked;
      trees = corpus.match(queries, search);
    }
    Forest forest(contexts.size());
    for (size_t i = 0; i < trees.size(); ++i) forest[seats(i)] = std::move(trees[i]);
    return forest;
  }
};

}  // namespace

NB_MODULE(_drafts, m) {
  nb::set_leak_warnings(false);  // an engine lives until its process ends
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Forest>(m, "Forest")
      .def(nb::init<size_t>())
      .def("get", &Forest::get)
      .def("set", &Forest::set)
      .def("assign", &Forest::assign)
      .def("copy", &Forest::copy)
      .def("sizes", &Forest::sizes)
      .def("chances", &Forest::chances)
      .def("nodes", &Forest::nodes)
      .def("count_accepted", &Forest::count_accepted)
      .def("first_tokens",
           [](const Forest& forest, Longs seats) {
             auto out = zeros<int64_t>({requests(seats)});
             for (size_t i = 0; i < requests(seats); ++i) out.data()[i] = forest[seats(i)].at(0).token;
             return out;
           })
      .def("cut",
           [](const Forest& forest, Longs seats, int depth) {
             return forest.map(seats, [&](const Tree& tree, int64_t) { return cut(tree, depth); });
           })
      .def("fuse", [](const Forest& forest, const Forest& other, Longs seats, int most) {
        most = std::clamp(most, 0, kMostGuesses);
        return forest.map(seats, [&](const Tree& tree, int64_t seat) { return fuse(tree, other[seat], most); });
      });

  nb::class_<Calibrations>(m, "Calibration")
      .def(nb::init<>())
      .def("apply", &Calibrations::apply, "forest"_a, "seats"_a, "sampled"_a, "rank"_a)
      .def("observe", &Calibrations::observe);

  nb::class_<Search>(m, "Search")
      .def(nb::init<int, int, int, int, bool, int>(), "min_window"_a, "max_window"_a, "min_breadth"_a, "max_breadth"_a,
           "breadth_first"_a, "guesses"_a);

  nb::class_<Ngrams>(m, "Ngrams")
      .def(nb::init<int64_t, int, size_t>(), "capacity"_a, "depth"_a, "seats"_a)
      .def("open", &Ngrams::open, "seat"_a, "tokens"_a, "tenant"_a, "urgent"_a)
      .def("extend", &Ngrams::extend, "seats"_a, "tokens"_a, "counts"_a, "urgent"_a)
      .def("propose", &Ngrams::propose, "seats"_a, "search"_a, "pending"_a = nb::none(),
           "pending_guesses"_a = nb::none())
      .def("catch_up", [](Ngrams& self, int64_t slices) { return self.corpus.catch_up(slices); }, Unlocked())
      .def("reset", [](Ngrams& self) { self.corpus.reset(); }, Unlocked())
      .def("size", [](Ngrams& self) { return self.corpus.size(); }, Unlocked())
      .def("count", [](Ngrams& self, const Tokens& ngram) { return self.corpus.count(ngram); }, Unlocked());
}
