// pdspec._kernels. Tensors arrive as addresses, so nothing links against torch; pdspec/kernels/native checks them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <variant>

#include "cpu.h"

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
  std::variant<Embed, Linear, Norm, Place, Scale, Rope, Attention, Sample, CopySlots> args;

  void run(Cpu& cpu, int64_t num_tokens) const {
    std::visit([&](const auto& op) { cpu.run(op, num_tokens); }, args);
  }
};

struct Program {
  std::vector<Op> ops;
};

}  // namespace

NB_MODULE(_kernels, m) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::enum_<DType>(m, "DType").value("f32", DType::f32).value("bf16", DType::bf16).value("f16", DType::f16);
  nb::enum_<Gate>(m, "Gate").value("none", Gate::none).value("silu", Gate::silu).value("gelu_tanh", Gate::gelu_tanh);
  nb::class_<Op>(m, "Op");
  nb::class_<Program>(m, "Program").def(nb::init<std::vector<Op>>());

  nb::class_<Packed>(m, "Packed")
      .def("__init__", [](Packed* self, Address data, Address bias, int64_t outputs, int64_t inputs, DType dtype,
                          Gate gate) { *self = {P{data}, P{bias}, outputs, inputs, dtype, gate}; });
  nb::class_<LayerKv>(m, "LayerKv")
      .def("__init__", [](LayerKv* self, Address data, DType dtype, int64_t page_stride, int64_t head_stride,
                          int64_t heads, int64_t page_size, int64_t head_dim) {
        *self = {P{data}, dtype, page_stride, head_stride, heads, page_size, head_dim};
      });

  nb::class_<Cpu>(m, "Cpu")
      .def(nb::init<const std::string&, int>())
      .def_static("instruction_sets", &Cpu::instruction_sets)
      .def_prop_ro("lanes", &Cpu::lanes)
      .def_prop_ro("tasks_run", &Cpu::tasks_run)
      .def("packed_size", [](Cpu& cpu, int64_t outputs, int64_t inputs, DType dtype,
                             Gate gate) { return cpu.packed_size({nullptr, nullptr, outputs, inputs, dtype, gate}); })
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
  m.def("scale", [](Address x, int64_t size, float factor) { return Op{Scale{P{x}, size, factor}}; });
  m.def("rope", [](Address qkv, Address table, Address q_norm, Address k_norm, float eps, Address positions,
                   Address slots, const LayerKv& kv, int64_t q_heads, Address q) {
    return Op{Rope{P{qkv}, P{table}, P{q_norm}, P{k_norm}, eps, P{positions}, P{slots}, kv, q_heads, P{q}}};
  });
  m.def("attention", [](Address q, const LayerKv& kv, Address page_table, int64_t table_stride, Address req_indices,
                        Address prefixes, Address masks, int64_t q_heads, int64_t window, float scale, Address out) {
    return Op{Attention{P{q}, kv, P{page_table}, table_stride, P{req_indices}, P{prefixes}, P{masks}, q_heads, window,
                        scale, P{out}}};
  });
  m.def("sample", [](Address logits, int64_t vocab, Address settings, Address seeds, Address positions, Address ids,
                     int64_t count, Address tokens, Address logprobs) {
    return Op{Sample{P{logits}, vocab, P{settings}, P{seeds}, P{positions}, P{ids}, count, P{tokens}, P{logprobs}}};
  });
  m.def("copy_slots",
        [](Address pool, int64_t page_bytes, int64_t page_size, int64_t planes, int64_t slot_bytes, Address from,
           Address to) { return Op{CopySlots{P{pool}, page_bytes, page_size, planes, slot_bytes, P{from}, P{to}}}; });
}
