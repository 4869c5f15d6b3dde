// pdspec._kernels. Tensors arrive as addresses, so nothing links against torch; pdspec/kernels/native checks them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <variant>

#include "cpu.h"
#include "drafting.h"
#include "indexing.h"

namespace nb = nanobind;
using namespace pdspec;

namespace {

// Converts to whichever pointer an argument record wants.
struct Pointer {
  uintptr_t address;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
};
using Address = uintptr_t;
using P = Pointer;

// An operation with everything bound but its number of tokens.
struct Op {
  std::variant<Embed, Linear, Norm, Place, Gather, Scale, Rope, Attention, StoreLatent, LatentAttention, Route, Experts,
               DeltaNet, CommitStates, SigmoidGate, Sample, CopySlots>
      args;

  void run(Cpu& cpu, int64_t num_tokens) const {
    std::visit([&](const auto& op) { cpu.run(op, num_tokens); }, args);
  }
};

struct Program {
  std::vector<Op> ops;
};

// These two own the arrays that operations point into, so they must outlive them.
struct HeadMatrices {
  std::vector<Packed> keys_up, values_up;
};

struct ExpertList {
  std::vector<Expert> experts;
};

void bind_latent(nb::module_& m) {
  nb::class_<HeadMatrices>(m, "HeadMatrices").def(nb::init<std::vector<Packed>, std::vector<Packed>>());
  m.def("store_latent", [](Address compressed, Address table, Address norm, float eps, bool interleaved,
                           Address positions, Address slots, const LayerKv& kv, float scale) {
    return Op{StoreLatent{P{compressed}, P{table}, P{norm}, eps, interleaved, P{positions}, P{slots}, kv, scale}};
  });
  m.def("latent_attention", [](const Op& over_latents, const HeadMatrices& up, Address table, Address positions,
                               bool interleaved, float cache_scale) {
    Attention attention = std::get<Attention>(over_latents.args);
    attention.out_scale = cache_scale;
    return Op{LatentAttention{attention, up.keys_up.data(), up.values_up.data(), P{table}, P{positions}, interleaved}};
  });
}

void bind_experts(nb::module_& m) {
  nb::class_<ExpertList>(m, "ExpertList")
      .def(nb::init<>())
      .def("append",
           [](ExpertList& list, const Packed& gate_up, Address gate_up_order, const Packed& down, Address down_order) {
             list.experts.push_back({{gate_up, P{gate_up_order}}, {down, P{down_order}}});
           });
  m.def("route", [](Address logits, Address correction, int64_t experts, int64_t top_k, int64_t groups,
                    int64_t top_groups, bool sigmoid, bool normalize, float scale, Address slots, int64_t page_size,
                    Address loads, Address chosen, Address weights) {
    return Op{Route{P{logits}, P{correction}, experts, top_k, groups, top_groups, sigmoid, normalize, scale, P{slots},
                    page_size, P{loads}, P{chosen}, P{weights}}};
  });
  m.def("experts", [](Address x, int64_t size, const ExpertList& list, int64_t first, Address chosen, Address weights,
                      int64_t top_k, Address shared, Address shared_gate, Address out) {
    const int64_t count = list.experts.size();
    return Op{Experts{P{x}, size, list.experts.data(), first, count, P{chosen}, P{weights}, top_k, P{shared},
                      P{shared_gate}, P{out}}};
  });
}

void bind_delta_net(nb::module_& m) {
  nb::class_<StateShape>(m, "StateShape")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>());
  nb::class_<StateCache>(m, "StateCache")
      .def("__init__", [](StateCache* self, const StateShape& shape, Address data, int64_t page_stride,
                          int64_t page_floats, Address pages, int64_t pages_each, Address snapshot_pages,
                          int64_t snapshot_pages_each, Address snapshot_at, Address tentative) {
        *self = {shape,      P{data},           page_stride,         page_floats,    P{pages},
                 pages_each, P{snapshot_pages}, snapshot_pages_each, P{snapshot_at}, P{tentative}};
      });
  nb::class_<DeltaWeights>(m, "DeltaWeights")
      .def("__init__", [](DeltaWeights* self, Address conv, Address decay_rate, Address dt_bias, Address norm,
                          float eps) { *self = {P{conv}, P{decay_rate}, P{dt_bias}, P{norm}, eps}; });
  m.def("delta_net", [](const StateCache& cache, const DeltaWeights& weights, int64_t layer, Address qkvz, Address ba,
                        Address req_indices, Address prefixes, Address masks, Address out) {
    return Op{DeltaNet{cache, weights, layer, P{qkvz}, P{ba}, P{req_indices}, P{prefixes}, P{masks}, P{out}}};
  });
  m.def("commit_states", [](const StateCache& cache, const DeltaWeights& weights, int64_t layers, Address req_indices,
                            Address num_draft_tokens, Address roots, Address path, Address depth, int64_t width) {
    return Op{
        CommitStates{cache, weights, layers, P{req_indices}, P{num_draft_tokens}, P{roots}, P{path}, P{depth}, width}};
  });
  m.def("sigmoid_gate", [](Address x, Address gate, int64_t size) { return Op{SigmoidGate{P{x}, P{gate}, size}}; });
}

Trees trees_at(const std::array<Address, 4>& at) { return {P{at[0]}, P{at[1]}, P{at[2]}, P{at[3]}}; }

void bind_indexing(nb::module_& m) {
  nb::class_<RequestStates>(m, "RequestStates")
      .def("__init__", [](RequestStates* self, Address tokens, Address lengths, Address page_table, Address settings,
                          Address seeds, std::array<Address, 4> trees, int64_t slots, int64_t pages, int64_t page_size,
                          int64_t nodes, int64_t padding_index) {
        *self = {P{tokens}, P{lengths}, P{page_table}, P{settings}, P{seeds},     trees_at(trees),
                 slots,     pages,      page_size,     nodes,       padding_index};
      });
  nb::class_<ScheduledBatch>(m, "ScheduledBatch")
      .def("__init__", [](ScheduledBatch* self, Address req_indices, Address num_scheduled_tokens,
                          Address num_draft_tokens, Address samples, Address masked, int64_t requests) {
        *self = {P{req_indices}, P{num_scheduled_tokens}, P{num_draft_tokens}, P{samples}, P{masked}, requests};
      });
  nb::class_<Nodes>(m, "Nodes")
      .def("__init__", [](Nodes* self, int64_t count, int64_t width, Address by_node, Address settings, Address places,
                          Address roots) { *self = {count, width, P{by_node}, P{settings}, P{places}, P{roots}}; });

  m.def("lay_out", [](const RequestStates& states, const ScheduledBatch& batch, int64_t num_tokens, int64_t width,
                      Address forward_batch, Address root_indices) {
    lay_out(states, batch, num_tokens, width, P{forward_batch}, P{root_indices});
  });
  m.def("lay_out_nodes",
        [](const RequestStates& states, const ScheduledBatch& batch, Address root_indices, Address positions,
           const Nodes& out) { lay_out_nodes(states, batch, P{root_indices}, P{positions}, out); });
  m.def("accept", [](std::array<Address, 4> trees, Address num_draft_tokens, Address samples, int64_t requests,
                     int64_t width, Address path, Address depth) {
    accept(trees_at(trees), P{num_draft_tokens}, P{samples}, requests, width, {P{path}, P{depth}});
  });
  m.def("commit", [](const RequestStates& states, const ScheduledBatch& batch, const Nodes& nodes, Address path,
                     Address depth, Address samples, Address peaks, int64_t broken, std::array<Address, 5> out) {
    commit(states, batch, nodes, {P{path}, P{depth}}, P{samples}, P{peaks}, broken,
           {P{out[0]}, P{out[1]}, P{out[2]}, P{out[3]}, P{out[4]}});
  });
}

void bind_drafting(nb::module_& m) {
  m.def("lay_out_draft_extend",
        [](const RequestStates& states, const ScheduledBatch& batch, Address path, Address depth, Address root_indices,
           int64_t num_tokens, int64_t width, Address out, Address last_indices) {
          lay_out_draft_extend(states, batch, {P{path}, P{depth}}, P{root_indices}, num_tokens, width, P{out},
                               P{last_indices});
        });
  m.def("children",
        [](Address numbers, Address beam_scores, Address logprobs, int64_t nodes, int64_t k, Address scores,
           Address parents) { children(P{numbers}, P{beam_scores}, P{logprobs}, nodes, k, P{scores}, P{parents}); });
  m.def("top", [](Address scores, int64_t rows, int64_t width, int64_t count, Address best_scores, Address columns) {
    top(P{scores}, rows, width, count, P{best_scores}, P{columns});
  });
  m.def("follow", [](const RequestStates& states, std::array<Address, 4> in, int64_t requests, int64_t beam_width,
                     int64_t k, int64_t depth, int64_t first_number, int64_t draft_slots_ahead, bool filters,
                     Address out, Address settings) {
    const Level level{P{in[0]}, P{in[1]}, P{in[2]},     P{in[3]},          requests, beam_width,
                      k,        depth,    first_number, draft_slots_ahead, filters};
    follow(states, level, P{out}, P{settings});
  });
  m.def("build_trees", [](Address tokens, Address scores, Address parents, int64_t requests, int64_t width,
                          int64_t num_draft_tokens, Address trees, Address accept_probs) {
    build_trees({P{tokens}, P{scores}, P{parents}, requests, width}, num_draft_tokens, P{trees}, P{accept_probs});
  });
}

}  // namespace

NB_MODULE(_kernels, m) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  bind_indexing(m);
  bind_drafting(m);
  bind_latent(m);
  bind_experts(m);
  bind_delta_net(m);
  m.attr("STREAMS") = kStreams;

  nb::enum_<DType>(m, "DType")
      .value("f32", DType::f32)
      .value("bf16", DType::bf16)
      .value("f16", DType::f16)
      .value("f8", DType::f8);
  nb::enum_<Codes>(m, "Codes")
      .value("int4", Codes::int4)
      .value("int8", Codes::int8)
      .value("fp4", Codes::fp4)
      .value("fp8", Codes::fp8);
  nb::enum_<Gate>(m, "Gate")
      .value("none", Gate::none)
      .value("silu", Gate::silu)
      .value("gelu_tanh", Gate::gelu_tanh)
      .value("clamped_swiglu", Gate::clamped_swiglu);
  nb::class_<Op>(m, "Op");
  nb::class_<Program>(m, "Program").def(nb::init<std::vector<Op>>());

  nb::class_<Quantization>(m, "Quantization")
      .def(nb::init<>())
      .def("__init__", [](Quantization* self, Codes codes, int64_t group_size, Address scales, DType scale_dtype,
                          Address zeros, Address row_scales, bool integer_dots) {
        *self = {codes, group_size, P{scales}, scale_dtype, P{zeros}, P{row_scales}, integer_dots};
      });
  nb::class_<Packed>(m, "Packed")
      .def("__init__", [](Packed* self, Address data, Address bias, int64_t outputs, int64_t inputs, DType dtype,
                          Gate gate, const Quantization& quant, int64_t stream_distance) {
        *self = {P{data}, P{bias}, outputs, inputs, dtype, gate, quant, stream_distance};
      });
  nb::class_<LayerKv>(m, "LayerKv")
      .def("__init__", [](LayerKv* self, Address data, DType dtype, int64_t page_stride, int64_t head_stride,
                          int64_t heads, int64_t page_size, int64_t head_dim, int64_t latent_dim) {
        *self = {P{data}, dtype, page_stride, head_stride, heads, page_size, head_dim, latent_dim};
      });

  nb::class_<Cpu>(m, "Cpu")
      .def(nb::init<const std::string&, int>())
      .def_static("instruction_sets", &Cpu::instruction_sets)
      .def_prop_ro("lanes", &Cpu::lanes)
      .def_prop_ro("tasks_run", &Cpu::tasks_run)
      .def("stream_bytes", &Cpu::stream_bytes)
      .def(
          "search_scales",
          [](Cpu& cpu, Address matrix, DType dtype, int64_t outputs, int64_t inputs, int64_t group_size, Codes kind,
             const std::vector<float>& peaks, Address codes, Address scales) {
            const int64_t tries = peaks.size();
            cpu.search_scales(
                {P{matrix}, dtype, outputs, inputs, group_size, kind, peaks.data(), tries, P{codes}, P{scales}});
          },
          Unlocked())
      .def(
          "pack",
          [](Cpu& cpu, Address matrix, Address up, const Packed& weight) { cpu.pack({P{matrix}, P{up}, weight}); },
          Unlocked())
      .def(
          "run", [](Cpu& cpu, const Op& op, int64_t num_tokens) { op.run(cpu, num_tokens); }, Unlocked())
      .def(
          "replay",
          [](Cpu& cpu, const Program& program, int64_t num_tokens) {
            for (const Op& op : program.ops) op.run(cpu, num_tokens);
          },
          Unlocked());

  m.def("embed",
        [](const Packed& weight, Address tokens, Address out) { return Op{Embed{weight, P{tokens}, P{out}}}; });
  m.def("linear", [](Address x, const Packed& weight, Address out) { return Op{Linear{P{x}, weight, P{out}}}; });
  m.def("norm", [](Address x, Address residual, Address weight, Address out, int64_t size, float eps) {
    return Op{Norm{P{x}, P{residual}, P{weight}, P{out}, size, eps}};
  });
  m.def("place", [](Address x, Address out, int64_t size, int64_t out_stride, bool add) {
    return Op{Place{P{x}, P{out}, size, out_stride, add}};
  });
  m.def("gather", [](Address x, Address order, Address out, int64_t x_size, int64_t size) {
    return Op{Gather{P{x}, P{order}, P{out}, x_size, size}};
  });
  m.def("scale", [](Address x, int64_t size, float factor) { return Op{Scale{P{x}, size, factor}}; });
  m.def("rope",
        [](Address qkv, Address table, Address q_norm, Address k_norm, float eps, Address positions, Address slots,
           const LayerKv& kv, int64_t q_heads, Address q, float key_scale, float value_scale, int64_t rotated) {
          return Op{Rope{P{qkv}, P{table}, P{q_norm}, P{k_norm}, eps, P{positions}, P{slots}, kv, q_heads, P{q},
                         key_scale, value_scale, rotated}};
        });
  m.def("attention",
        [](Address q, const LayerKv& kv, Address page_table, int64_t table_stride, Address req_indices,
           Address prefixes, Address masks, int64_t q_heads, int64_t window, float scale, Address out, Address sinks) {
          return Op{Attention{P{q}, kv, P{page_table}, table_stride, P{req_indices}, P{prefixes}, P{masks}, q_heads,
                              window, scale, P{out}, P{sinks}}};
        });
  m.def("sample", [](Address logits, int64_t vocab, Address settings, Address seeds, Address positions, Address ids,
                     int64_t count, Address tokens, Address logprobs) {
    return Op{Sample{P{logits}, vocab, P{settings}, P{seeds}, P{positions}, P{ids}, count, P{tokens}, P{logprobs}}};
  });
  m.def("copy_slots",
        [](Address pool, int64_t page_bytes, int64_t page_size, int64_t planes, int64_t slot_bytes, Address from,
           Address to) { return Op{CopySlots{P{pool}, page_bytes, page_size, planes, slot_bytes, P{from}, P{to}}}; });
}
