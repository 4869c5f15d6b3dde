"""The sections, the most telling first. This module imports none of them, and so no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Section:
    name: str
    function: str  # MODULE:NAME; it takes a checks.run.Run
    about: str
    by_default: bool = True  # on a GPU; a rehearsal runs every section


def _section(name: str, function: str, about: str, by_default: bool = True) -> Section:
    return Section(name, f"{__name__}.{function}", about, by_default)


SECTIONS = (
    _section("build", "build:check", "Builds csrc/ with no network"),
    _section("kernels", "launch:compare_kernels", "Each kernel against the reference, as at launch"),
    _section("defaults", "launch:check_defaults", "A worker with default flags serves a burst"),
    _section("graphs", "schedule:check_graphs", "Graphs and eager steps, as batches shrink and grow"),
    _section("eagle3", "speculation:check_eagle3", "EAGLE-3's tokens and acceptance"),
    _section("split-zmq", "split:check_zmq", "KV transfers between two processes over ZeroMQ"),
    _section("split-nixl", "split:check_nixl", "KV transfers between two processes over NIXL"),
    _section("ngram", "speculation:check_ngram", "The n-gram drafter's tokens and acceptance"),
    _section("overlap", "schedule:check_overlap", "Overlap on and off, with stops and pre-emption"),
    _section("long", "schedule:check_long", "Long contexts beside short ones"),
    _section("sampling", "sampling:check_options", "Filters, penalties, biases, logprobs, min_tokens"),
    _section("grammar", "sampling:check_grammar", "A grammar's masks at every node of a tree"),
    _section("quantized", "quantized:check", "Quantised weights, FP8 KV, and a model as its own draft"),
    _section("experts", "experts:check", "Routes and experts at three large models' shapes, and in a graph"),
    _section("mla", "latent:check", "Latent attention at DeepSeek-V3's shapes, and in a graph"),
    _section("delta-net", "delta_net:check", "Gated delta nets at Qwen3-Next's shapes, and in a graph"),
    _section("tiers", "tiers:check", "Pages that come back from host memory and from a folder"),
    _section("nccl", "ranks:check", "Tensor parallelism over two devices"),
    _section("defaults-eagle3", "launch:check_eagle3_defaults", "A worker with a head serves a burst"),
    _section("speed", "speed:check_decode", "Step times, and the share of measured bandwidth"),
    _section("speed-graphs", "speed:check_graphs", "The merged graph, separate graphs and eager steps"),
    _section("speed-attention", "attention:check_speed", "Attention beside PyTorch's"),
    _section("speed-quantized", "quantized:check_speed", "Step times with quantised weights and KV"),
    _section("speed-experts", "experts:check_speed", "An expert layer's time, and its share of bandwidth"),
    _section("speed-mla", "latent:check_speed", "Latent attention's time, for decoding and for a prompt"),
    _section("speed-delta-net", "delta_net:check_speed", "A delta net's time, for decoding, trees and a prompt"),
    _section("speed-images", "images:check", "First tokens for pictures, and streams beside the vision tower"),
    _section("speed-tiers", "tiers:check_speed", "First tokens from each cache tier, and the cost of writing"),
    _section("kernel-tests", "suites:check_kernels", "tests/cuda: each kernel against the reference"),
    _section("step-tests", "suites:check_steps", "tests/cuda: equal steps in float32"),
    _section("conformance", "suites:check_conformance", "tests/cuda: every family, format and drafter"),
    _section(
        "tiles",
        "attention:sweep_tiles",
        "Sweeps attention's tile sizes, and saves the best",
        by_default=False,
    ),
)
