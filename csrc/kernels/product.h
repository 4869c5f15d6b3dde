// One matrix product, as tasks: first its activations are put in the form that the kernel takes, a tile of tokens at a
// time, and then blocks of tokens meet runs of panels. So several products can share one turn of the thread pool.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "panels.h"
#include "scratch.h"
#include "thread_pool.h"

namespace pdspec {
namespace {

constexpr int64_t kActivationBlockBytes = 256 << 10;  // activations that stay in L2 while the weights stream past
constexpr int64_t kWeightTaskBytes = 128 << 10;
constexpr int64_t kCodeTaskBytes = 64 << 10;
constexpr int64_t kBlockStep = 24;  // tokens: a multiple of every instruction set's tile height
constexpr int64_t kFloatTile = 8;   // tokens that one task prepares, where they are not rounded to int8

inline PanelLayout layout_of(const Packed& weight, const Isa& isa) {
  return {weight, isa.lanes, isa.pair_up != nullptr};
}

class Product {
 public:
  // There is at least one token.
  Product(const Isa& isa, const Linear& op, int64_t num_tokens)
      : isa_(&isa), op_(op), layout_(layout_of(op.weight, isa)), num_tokens_(num_tokens) {
    const int64_t inputs = op.weight.inputs;
    if (on_integers()) {
      const int64_t block_size = isa.block_size(op.weight.quant);
      tiles_ = ceil_div(num_tokens, isa.integer_tile_rows);
      x_ = {nullptr, nullptr, num_tokens / tiles_, num_tokens % tiles_, block_size, ceil_div(inputs, block_size)};
      block_ = ceil_div(kActivationBlockBytes, isa.integer_tile_rows * inputs);
      run_ = ceil_div(kCodeTaskBytes, 4 * layout_.depth * layout_.width);
    } else {
      tiles_ = ceil_div(num_tokens, kFloatTile);
      block_ = std::clamp<int64_t>(kActivationBlockBytes / (4 * token_floats()) / kBlockStep, 1, 4) * kBlockStep;
      run_ = ceil_div(kWeightTaskBytes, 4 * isa.lanes * inputs);
      if (num_tokens <= isa.twin_tokens && op.weight.quant.codes == Codes::none) {
        twins_ = layout_.panels / 2;
        run_ = ceil_div(run_, 2);
      }
    }
  }

  // Whether the kernel can read float32 activations where they lie, if they are dense.
  bool reads_in_place() const { return !on_integers() && !layout_.paired; }

  // Of the prepared activations, in whole cache lines.
  int64_t floats() const {
    if (!on_integers()) return round_up(num_tokens_ * token_floats(), 16);
    return code_floats() + round_up(num_tokens_ * x_.blocks * sizeof(BlockScale) / 4, 16);
  }

  void prepare_in(float* space) {
    op_.x = space_ = space;
    if (!on_integers()) return;
    x_.codes = reinterpret_cast<int8_t*>(space);
    x_.scales = reinterpret_cast<BlockScale*>(space + code_floats());
  }

  int64_t tiles() const { return tiles_; }

  // `vector_of(token)` is that token's activations.
  template <class Source>
  void prepare(int64_t tile, Source vector_of) const {
    const int64_t inputs = op_.weight.inputs;
    const Range tokens =
        on_integers() ? x_.tokens(tile) : Range{tile * kFloatTile, least(num_tokens_, (tile + 1) * kFloatTile)};
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const float* x = vector_of(token);
      if (on_integers())
        isa_->round_activations(op_.weight, x, x_, tokens, token);
      else if (layout_.paired)
        isa_->pair_up(x, inputs, space_ + token * layout_.depth);
      else
        std::memcpy(space_ + token * inputs, x, inputs * sizeof(float));
    }
  }

  int64_t tasks() const { return ceil_div(rows(), block_) * runs(); }

  void multiply(int64_t task) const {
    const int64_t first = task / runs() * block_;
    const int64_t first_panel = task % runs() * run_;
    const Range block{first, least(rows(), first + block_)};
    const Range panels{first_panel, least(layout_.panels - twins_, first_panel + run_)};
    if (on_integers()) return isa_->integer_linear(op_, x_, block, panels);
    if (!twins_) return isa_->linear(op_, block, panels);
    isa_->twin_linear(op_, num_tokens_, {panels.begin, least(panels.end, twins_)}, twins_);
    if (panels.end > twins_) isa_->linear(op_, block, {2 * twins_, layout_.panels});  // the odd one
  }

 private:
  bool on_integers() const { return op_.weight.quant.integer_dots; }
  int64_t rows() const { return on_integers() ? tiles_ : num_tokens_; }  // what a block is counted in
  int64_t runs() const { return ceil_div(layout_.panels - twins_, run_); }
  int64_t token_floats() const { return layout_.paired ? layout_.depth : op_.weight.inputs; }
  int64_t code_floats() const { return round_up(num_tokens_ * x_.blocks * x_.block_size / 4, 16); }

  const Isa* isa_;
  Linear op_;
  PanelLayout layout_;
  int64_t num_tokens_, tiles_;
  int64_t block_, run_;  // of one task: its rows, and its panels
  int64_t twins_ = 0;    // if the panels' halves run side by side, how many each has
  float* space_ = nullptr;
  IntegerActivations x_{};
};

// Calls body(product, i) for each i under count(product), for all the products in one turn of the pool.
template <class Count, class Body>
void share_out(ThreadPool& pool, const std::vector<Product>& products, Count count, Body body) {
  std::vector<int64_t> starts(products.size() + 1);
  for (size_t i = 0; i < products.size(); ++i) starts[i + 1] = starts[i] + (products[i].*count)();
  pool.run(starts.back(), [&](int64_t task) {
    const int64_t product = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
    body(product, task - starts[product]);
  });
}

// Runs products side by side. `vector_of(product, token)` gives their activations.
template <class Source>
void run_together(ThreadPool& pool, std::vector<Product>& products, Source vector_of) {
  thread_local Buffer buffer;  // the caller's, which all threads write to
  int64_t floats = 0;
  for (const Product& product : products) floats += product.floats();
  float* space = buffer.at_least(floats);
  for (Product& product : products) {
    product.prepare_in(space);
    space += product.floats();
  }
  share_out(pool, products, &Product::tiles, [&](int64_t product, int64_t tile) {
    products[product].prepare(tile, [&](int64_t token) { return vector_of(product, token); });
  });
  share_out(pool, products, &Product::tasks, [&](int64_t product, int64_t task) { products[product].multiply(task); });
}

}  // namespace
}  // namespace pdspec
