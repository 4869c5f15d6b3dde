// The arguments of each CPU operation. Activations are float32 [tokens, features]; weights and KV keep their own type.
#pragma once

#include <cstddef>
#include <cstdint>

#include "delta_net.h"

namespace pdspec {

enum class DType { f32, bf16, f16, f8 };

// What a quantised matrix holds for each weight. pdspec/kernels/quantized.py defines them.
enum class Codes { none, int4, int8, fp4, fp8 };

// How a gated matrix's two products are combined. pdspec/kernels/matrix.py defines them.
enum class Gate { none, silu, gelu_tanh, clamped_swiglu };

struct Range {
  int64_t begin, end;

  __attribute__((always_inline)) int64_t size() const { return end - begin; }
};

// A weight is (the value of its code - its group's zero) * its group's scale * its output's scale.
struct Quantization {
  Codes codes = Codes::none;
  int64_t group_size = 0;        // in inputs, and a multiple of 16
  const void* scales = nullptr;  // [panels, groups, 2 * lanes]
  DType scale_dtype = DType::f32;
  const int8_t* zeros = nullptr;      // shaped like the scales, or null
  const float* row_scales = nullptr;  // [panels, 2 * lanes], or null
  bool integer_dots = false;          // whether a product rounds its activations to int8
};

// Pairs of panel rows are dealt in turn to four streams, each of which runs on through all the panels. A product so
// reads four long sequences side by side, which a core's prefetchers fetch about a third faster than one.
constexpr int kStreams = 4;

// A matrix [outputs, inputs], stored as panels [inputs, 2 * lanes]. A plain panel holds 2 * lanes neighbouring outputs.
// A gated one holds `lanes` gate outputs, then their up outputs. In bf16 the two halves of a panel row are interleaved,
// so that a shift and a mask widen them; but an instruction set that multiplies bf16 as it is has a panel row for each
// pair of inputs. Integer and FP4 codes are in 32-bit words, each with four or eight neighbouring inputs of one output.
// PanelLayout, in panels.h, says where the elements lie.
struct Packed {
  void* data;
  const float* bias;  // [panels, 2 * lanes], or null
  int64_t outputs, inputs;
  DType dtype;  // of the elements, unless they are words
  Gate gate;
  Quantization quant = {};
  int64_t stream_distance = 0;  // bytes from the start of one stream to the start of the next

  __attribute__((always_inline)) bool gated() const { return gate != Gate::none; }
};

struct Linear {
  const float* x;
  Packed weight;
  float* out;
  int64_t out_stride = weight.outputs;
};

// What goes with one token's block of int8 activations.
struct BlockScale {
  float scale;
  int32_t start;  // of a dot product. It cancels the offset that makes the weights unsigned.
  float sum;      // of the block's scaled codes, for zero points
};

// A batch's activations as int8, in tiles of a few tokens. A tile is [steps of 16 inputs, tokens, 16], and its scales
// are [blocks, tokens]. Each token is rounded alone, so its tile changes no bit of its result.
struct IntegerActivations {
  int8_t* codes;
  BlockScale* scales;
  int64_t height, taller;
  int64_t block_size, blocks;  // of one token

  __attribute__((always_inline)) Range tokens(int64_t tile) const { return {first_token(tile), first_token(tile + 1)}; }

  // The first `taller` tiles have one token more.
  __attribute__((always_inline)) int64_t first_token(int64_t tile) const {
    return tile * height + (tile < taller ? tile : taller);
  }
};

// Rounds a matrix to codes, with the best of several scales for each group. See pdspec/kernels/reference/search.py.
struct ScaleSearch {
  const void* matrix;
  DType dtype;
  int64_t outputs, inputs, group_size;
  Codes kind;
  const float* peaks;  // the values to try for a group's largest weight
  int64_t tries;
  uint8_t* codes;    // [outputs, inputs]
  uint16_t* scales;  // bf16 [outputs, groups]
};
constexpr int64_t kLargestSearchedGroup = 128;

// out = rms_norm(residual += x) * weight. Without x the residual is only read.
struct Norm {
  const float* x;
  float* residual;
  const float* weight;
  float* out;
  int64_t size;  // of a token's vector
  float eps;
};

// One layer's keys and values: [pages, heads, 2, page_size, head_dim], with strides in elements.
// Latent attention has keys alone, whose first `latent_dim` elements are their values too.
struct LayerKv {
  void* data;
  DType dtype;
  int64_t page_stride, head_stride, heads, page_size, head_dim;
  int64_t latent_dim = 0;

  __attribute__((always_inline)) int64_t value_dim() const { return latent_dim ? latent_dim : head_dim; }
  __attribute__((always_inline)) int64_t value_offset() const { return latent_dim ? 0 : page_size * head_dim; }
};

struct Rope {
  const float* qkv;
  const float* table;  // [positions, rotated]: cosines, then sines
  const float *q_norm, *k_norm;
  float eps;
  const int64_t *positions, *slots;
  LayerKv kv;
  int64_t q_heads;
  float* q;
  float key_scale = 1, value_scale = 1;  // the pages hold each divided by its scale
  int64_t rotated = kv.head_dim;         // the first elements of a head
};

// Normalises each token's latent vector, rotates its RoPE key, and writes both to its slot.
struct StoreLatent {
  const float* compressed;
  const float *table, *norm;
  float eps;
  bool interleaved;
  const int64_t *positions, *slots;
  LayerKv kv;
  float scale;  // the pages hold both divided by it
};

// A token sees its request's slots below `prefix`, and slot prefix + b where bit b of its mask is set.
struct Attention {
  const float* q;
  LayerKv kv;
  const int32_t* page_table;
  int64_t table_stride;
  const int64_t *req_indices, *prefixes;
  const uint64_t* masks;
  int64_t q_heads;
  int64_t window;  // how many of the latest visible keys count; 0 for all
  float scale;     // of the scores
  float* out;
  const float* sinks = nullptr;  // [q_heads]: one more score for each query, of a key whose value is zero
  float out_scale = 1;
};

// Its queries are not yet rotated, and its output has each head's value.
struct LatentAttention {
  Attention attention;
  const Packed *keys_up, *values_up;  // [heads], of [latent_dim, nope_dim] and [value_dim, latent_dim]
  const float* table;
  const int64_t* positions;
  bool interleaved;
};

constexpr int64_t kMaxExperts = 1024;

// Chooses each token's experts, and counts them. Routing, in pdspec/core/moe_config.py, has the settings.
struct Route {
  const float* logits;      // [tokens, experts]
  const float* correction;  // [experts], or null
  int64_t experts, top_k, groups, top_groups;
  bool sigmoid, normalize;
  float scale;
  const int64_t* slots;
  int64_t page_size;  // a token whose slot is under it is padding, and is not counted
  int64_t* loads;     // [experts]
  int32_t* chosen;    // [tokens, top_k], rising
  float* weights;
};

struct ExpertMatrix {
  Packed weight;
  const int32_t* order;  // the input that each stored column multiplies, or null
};

struct Expert {
  ExpertMatrix gate_up, down;
};

// The weighted sum of those of each token's experts that are held, and then of the shared expert.
struct Experts {
  const float* x;
  int64_t size;  // of a token's vector
  const Expert* experts;
  int64_t first, count;  // their numbers
  const int32_t* chosen;
  const float* weights;
  int64_t top_k;
  const float *shared, *shared_gate;  // [tokens, size] and [tokens]; either may be null
  float* out;
};

// Attention over some of the keys, for the queries that some tokens of one request have on one KV head.
struct Partial {
  float* out;  // [queries, stride]: the weighted values, not yet divided by `sum`
  int64_t stride;
  float* best;  // [queries]: the highest score, which has the weight 1
  float* sum;   // [queries]: of the weights. Where it is 0 the query has no key here, and the rest means nothing.
};

// The `count` best tokens of each row of logits, under the sampler's noise.
struct Sample {
  const float* logits;  // [rows, vocab]
  int64_t vocab;
  const float* settings;  // [rows, 4]: temperature, top-k, top-p, min-p
  const int64_t *seeds, *positions;
  const int32_t* ids;  // the token that each column stands for, or null where that is its number
  int64_t count;
  int64_t* tokens;  // [rows, count], best first
  float* logprobs;  // [rows, count], or null
};

// The widest panel of any instruction set. Scratch sizes are rounded up to it.
constexpr int64_t kWidestPanel = 32;

// One thread's share of each operation, compiled once for each instruction set.
struct Isa {
  const char* name;
  int64_t lanes;
  // Rounds a token's vector to bf16 pairs, which `linear` then takes as its x for bf16 weights. Null where weights are
  // widened.
  void (*pair_up)(const float* x, int64_t count, float* pairs);
  void (*linear)(const Linear&, Range tokens, Range panels);
  // For at most `twin_tokens`, and plain weights. Each of `panels` runs beside its twin, `distance` panels on.
  int64_t twin_tokens;
  void (*twin_linear)(const Linear&, int64_t num_tokens, Range panels, int64_t distance);
  int64_t integer_tile_rows;
  int64_t (*block_size)(const Quantization&);
  void (*round_activations)(const Packed&, const float* x, const IntegerActivations&, Range tile, int64_t token);
  void (*integer_linear)(const Linear&, const IntegerActivations&, Range tiles, Range panels);
  void (*search_scales)(const ScaleSearch&, int64_t first_output);  // for `lanes` outputs
  void (*norm)(const Norm&, int64_t token);
  void (*rope)(const Rope&, int64_t token);
  void (*rotate)(const float* x, const float* angles, int64_t size, bool interleaved, float* out);
  void (*store_latent)(const StoreLatent&, int64_t token);
  void (*route)(const Route&, int64_t token);
  float (*sigmoid)(float);
  void (*add_scaled)(const float* x, float weight, int64_t size, float* out);
  // `tokens` belong to one request. parts.h says which keys a part has.
  void (*attend)(const Attention&, Range tokens, int64_t head, int64_t part, const Partial& result, float* scratch);
  void (*merge)(const Partial& total, const Partial& next, int64_t queries, int64_t head_dim);
  void (*normalize)(const Attention&, Range tokens, int64_t head, const Partial& total);
  void (*sample)(const Sample&, int64_t row, float* scratch);
  // `tokens` are all those of one request, and `head` is a key head.
  void (*delta_net)(const DeltaNet&, Range tokens, int64_t head, float* scratch);
  void (*commit_state)(const CommitStates&, int64_t request, int64_t layer, int64_t head, float* scratch);
  void (*sigmoid_gate)(const SigmoidGate&, int64_t token);
};

}  // namespace pdspec
