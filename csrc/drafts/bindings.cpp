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

constexpr int kMaxDraftTokens = 63;  // a tree mask is one machine word

template <typename T, int Dims>
using In = nb::ndarray<const T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;
using Longs = In<int64_t, 1>;       // [requests], unless it is said to be by request index
using TokenTable = In<int64_t, 2>;  // [requests, width]
using Counters = nb::ndarray<int64_t, nb::shape<-1, kMaxDraftTokens>, nb::c_contig, nb::device::cpu>;
template <typename T>
using Out = nb::ndarray<nb::numpy, T>;

template <typename T>
Out<T> zeros(std::initializer_list<size_t> shape) {
  size_t size = 1;
  for (size_t each : shape) size *= each;
  T* data = new T[size + 1]();
  return Out<T>(data, shape, nb::capsule(data, [](void* owned) noexcept { delete[] static_cast<T*>(owned); }));
}

template <typename Table>
auto row_of(const Table& table, size_t row) {
  return table.data() + row * table.shape(1);
}

// The number of requests, which is the length of every array.
template <typename... Arrays>
size_t requests(const Longs& req_indices, const Arrays&... others) {
  if (((others.shape(0) != req_indices.shape(0)) || ...)) throw std::invalid_argument("arrays of different lengths");
  return req_indices.shape(0);
}

// The tokens that a step committed for one request.
struct Committed {
  const int64_t* tokens;
  int count;

  Committed(const TokenTable& table, const Longs& counts, size_t request)
      : tokens(row_of(table, request)), count(int(std::min<int64_t>(counts(request), table.shape(1)))) {}
};

using Columns = std::tuple<Tokens, std::vector<int32_t>, std::vector<float>>;

struct Forest {
  std::vector<Tree> trees;

  explicit Forest(size_t max_requests) : trees(max_requests) {}
  Tree& operator[](int64_t req_index) { return trees.at(req_index); }
  const Tree& operator[](int64_t req_index) const { return trees.at(req_index); }

  Columns get(int64_t req_index) const {
    Columns columns;
    auto& [tokens, parents, accept_probs] = columns;
    for (const DraftToken& draft : (*this)[req_index]) {
      tokens.push_back(draft.token);
      parents.push_back(draft.parent);
      accept_probs.push_back(draft.accept_prob);
    }
    return columns;
  }

  template <typename Token>
  void put(int64_t req_index, const Token* tokens, const Token* parents, const float* accept_probs, size_t size) {
    if (size > kMaxDraftTokens) throw std::invalid_argument("a tree has at most 63 draft tokens");
    Tree& tree = (*this)[req_index];
    tree.clear();
    for (size_t i = 0; i < size; ++i) {
      if (parents[i] < 0 || size_t(parents[i]) > i) throw std::invalid_argument("parents must come first");
      tree.push_back({int32_t(tokens[i]), int32_t(parents[i]), accept_probs[i] > 0.f ? accept_probs[i] : 0.f});
    }
  }

  void set(int64_t req_index, const Tokens& tokens, const Tokens& parents, const std::vector<float>& accept_probs) {
    if (parents.size() != tokens.size() || accept_probs.size() != tokens.size())
      throw std::invalid_argument("a tree needs a parent and an acceptance probability for each token");
    put(req_index, tokens.data(), parents.data(), accept_probs.data(), tokens.size());
  }

  void assign(Longs req_indices, Longs sizes, TokenTable tokens, TokenTable parents, In<float, 2> accept_probs) {
    const size_t width = std::min({tokens.shape(1), parents.shape(1), accept_probs.shape(1)});
    for (size_t i = 0; i < requests(req_indices, sizes, tokens, parents, accept_probs); ++i) {
      const size_t size = std::min<size_t>(sizes(i), width);
      put(req_indices(i), row_of(tokens, i), row_of(parents, i), row_of(accept_probs, i), size);
    }
  }

  void copy(const Forest& other, Longs req_indices) {
    for (size_t i = 0; i < requests(req_indices); ++i) (*this)[req_indices(i)] = other[req_indices(i)];
  }

  Out<int64_t> sizes(Longs req_indices) const {
    auto out = zeros<int64_t>({requests(req_indices)});
    for (size_t i = 0; i < requests(req_indices); ++i) out.data()[i] = int64_t((*this)[req_indices(i)].size());
    return out;
  }

  Out<float> accept_probs(Longs req_indices, size_t width) const {
    auto out = zeros<float>({requests(req_indices), width});
    for (size_t i = 0; i < requests(req_indices); ++i) {
      const Tree& tree = (*this)[req_indices(i)];
      float least = 1.f;
      for (size_t j = 0; j < std::min(width, tree.size()); ++j) {
        least = std::min(least, tree[j].accept_prob);
        out.data()[i * width + j] = least;
      }
    }
    return out;
  }

  Out<int64_t> nodes(Longs req_indices, Longs num_draft_tokens) const {
    const auto taken = [&](size_t i) { return std::min<size_t>(num_draft_tokens(i), (*this)[req_indices(i)].size()); };
    size_t total = 0;
    for (size_t i = 0; i < requests(req_indices, num_draft_tokens); ++i) total += taken(i);
    auto out = zeros<int64_t>({6, total});
    int64_t* column = out.data();
    int64_t depths[1 + kMaxDraftTokens] = {0};
    uint64_t masks[1 + kMaxDraftTokens] = {1};
    for (size_t i = 0; i < requests(req_indices); ++i) {
      for (size_t node = 1; node <= taken(i); ++node, ++column) {
        const DraftToken& draft = (*this)[req_indices(i)][node - 1];
        depths[node] = depths[draft.parent] + 1;
        masks[node] = masks[draft.parent] | uint64_t{1} << node;
        const int64_t fields[] = {req_indices(i), int64_t(node), draft.token,
                                  draft.parent,   depths[node],  int64_t(masks[node])};
        for (size_t field = 0; field < 6; ++field) column[field * total] = fields[field];
      }
    }
    return out;
  }

  template <typename Function>
  Forest map(const Longs& req_indices, Function function) const {
    Forest out(trees.size());
    for (size_t i = 0; i < requests(req_indices); ++i) {
      const int64_t req_index = req_indices(i);
      out[req_index] = function((*this)[req_index], req_index);
    }
    return out;
  }

  void count_accepted(Longs req_indices, Longs num_draft_tokens, TokenTable tokens, Longs counts, Longs drafters,
                      Counters reached, Counters accepted) const {
    for (size_t i = 0; i < requests(req_indices, num_draft_tokens, tokens, counts, drafters); ++i) {
      const size_t drafter = size_t(drafters(i));
      if (drafter >= std::min(reached.shape(0), accepted.shape(0))) throw std::out_of_range("no such drafter");
      const Tree& tree = (*this)[req_indices(i)];
      const Committed committed(tokens, counts, i);
      const auto verified = tree.begin() + std::min<size_t>(num_draft_tokens(i), tree.size());
      for (int depth = 0, node = 0; depth < committed.count; ++depth) {
        const auto is_child = [&](const DraftToken& draft) { return draft.parent == node; };
        if (std::none_of(tree.begin(), verified, is_child)) break;
        ++reached(drafter, depth);
        node = find_child(tree, int(num_draft_tokens(i)), node, int32_t(committed.tokens[depth]));
        if (!node) break;
        ++accepted(drafter, depth);
      }
    }
  }
};

// Greedy and sampled requests are calibrated apart. `sampled` is by request index.
struct Calibrations {
  Calibration own[2];

  Calibration& of(const Longs& sampled, int64_t req_index) {
    if (size_t(req_index) >= sampled.shape(0)) throw std::out_of_range("no such request index");
    return own[sampled(req_index) != 0];
  }

  Forest apply(const Forest& forest, Longs req_indices, Longs sampled, bool rank) {
    return forest.map(req_indices, [&](const Tree& tree, int64_t req_index) {
      Tree corrected = of(sampled, req_index).apply(tree);
      return rank ? ranked(corrected) : corrected;
    });
  }

  void observe(const Forest& forest, Longs req_indices, Longs sampled, TokenTable tokens, Longs counts) {
    for (size_t i = 0; i < requests(req_indices, tokens, counts); ++i) {
      const Committed committed(tokens, counts, i);
      of(sampled, req_indices(i)).observe(forest[req_indices(i)], committed.tokens, committed.count);
    }
  }
};

// The corpus, and the last tokens of each running request.
struct Ngrams {
  struct Context {
    Tokens tail;
    int32_t tenant = 0;
  };

  Corpus corpus;
  std::vector<Context> contexts;

  Ngrams(int64_t capacity, int depth, size_t max_requests) : corpus(capacity, depth), contexts(max_requests) {}

  void keep_tail(int64_t req_index, const Tokens& tokens) {
    contexts.at(req_index).tail.assign(tokens.end() - std::min<size_t>(tokens.size(), corpus.depth()), tokens.end());
  }

  void open(int64_t req_index, Tokens tokens, int32_t tenant, bool urgent) {
    keep_tail(req_index, tokens);
    contexts[req_index].tenant = tenant;
    std::vector<Lesson> lessons;
    lessons.push_back({std::move(tokens), 0, tenant, true});
    corpus.insert(std::move(lessons), urgent);
  }

  void extend(Longs req_indices, TokenTable tokens, Longs counts, bool urgent) {
    std::vector<Lesson> lessons;
    lessons.reserve(requests(req_indices, tokens, counts));
    for (size_t i = 0; i < requests(req_indices); ++i) {
      const Committed committed(tokens, counts, i);
      if (committed.count <= 0) continue;
      const Context& context = contexts.at(req_indices(i));
      Lesson& lesson = lessons.emplace_back(Lesson{{}, int64_t(context.tail.size()), context.tenant});
      lesson.tokens.reserve(context.tail.size() + committed.count);
      lesson.tokens = context.tail;
      lesson.tokens.insert(lesson.tokens.end(), committed.tokens, committed.tokens + committed.count);
      keep_tail(req_indices(i), lesson.tokens);
    }
    if (!lessons.empty()) corpus.insert(std::move(lessons), urgent);
  }

  Forest propose(Longs req_indices, const Search& search, const Forest* pending,
                 std::optional<Longs> pending_draft_tokens) {
    if (search.num_draft_tokens > kMaxDraftTokens) throw std::invalid_argument("a tree has at most 63 draft tokens");
    std::vector<PendingStep> steps;
    steps.reserve(requests(req_indices));  // so that the queries can point into it
    std::vector<Query> queries;
    for (size_t i = 0; i < requests(req_indices, pending_draft_tokens.value_or(req_indices)); ++i) {
      const Context& context = contexts.at(req_indices(i));
      if (pending) steps.push_back({(*pending)[req_indices(i)], int(pending_draft_tokens.value()(i))});
      queries.push_back({context.tail, context.tenant, pending ? &steps.back() : nullptr});
    }
    std::vector<Tree> trees;
    {
      nb::gil_scoped_release unlocked;
      trees = corpus.match(queries, search);
    }
    Forest forest(contexts.size());
    for (size_t i = 0; i < trees.size(); ++i) forest[req_indices(i)] = std::move(trees[i]);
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
      .def("accept_probs", &Forest::accept_probs)
      .def("nodes", &Forest::nodes)
      .def("count_accepted", &Forest::count_accepted)
      .def("first_tokens",
           [](const Forest& forest, Longs req_indices) {
             auto out = zeros<int64_t>({requests(req_indices)});
             for (size_t i = 0; i < requests(req_indices); ++i) out.data()[i] = forest[req_indices(i)].at(0).token;
             return out;
           })
      .def("cut",
           [](const Forest& forest, Longs req_indices, int depth) {
             return forest.map(req_indices, [&](const Tree& tree, int64_t) { return cut(tree, depth); });
           })
      .def("fuse", [](const Forest& forest, const Forest& other, Longs req_indices, int most) {
        most = std::clamp(most, 0, kMaxDraftTokens);
        return forest.map(req_indices,
                          [&](const Tree& tree, int64_t req_index) { return fuse(tree, other[req_index], most); });
      });

  nb::class_<Calibrations>(m, "Calibration")
      .def(nb::init<>())
      .def("apply", &Calibrations::apply, "forest"_a, "req_indices"_a, "sampled"_a, "rank"_a)
      .def("observe", &Calibrations::observe);

  nb::class_<Search>(m, "Search")
      .def(nb::init<int, int, int, int, bool, int>(), "min_window"_a, "max_window"_a, "min_breadth"_a, "max_breadth"_a,
           "breadth_first"_a, "num_draft_tokens"_a);

  nb::class_<Ngrams>(m, "Ngrams")
      .def(nb::init<int64_t, int, size_t>(), "capacity"_a, "depth"_a, "max_requests"_a)
      .def("open", &Ngrams::open, "req_index"_a, "tokens"_a, "tenant"_a, "urgent"_a)
      .def("extend", &Ngrams::extend, "req_indices"_a, "tokens"_a, "counts"_a, "urgent"_a)
      .def("propose", &Ngrams::propose, "req_indices"_a, "search"_a, "pending"_a = nb::none(),
           "pending_draft_tokens"_a = nb::none())
      .def(
          "catch_up", [](Ngrams& self, int64_t slices) { return self.corpus.catch_up(slices); }, Unlocked())
      .def(
          "reset", [](Ngrams& self) { self.corpus.reset(); }, Unlocked())
      .def(
          "size", [](Ngrams& self) { return self.corpus.size(); }, Unlocked())
      .def("count", [](Ngrams& self, const Tokens& ngram) { return self.corpus.count(ngram); }, Unlocked());
}
