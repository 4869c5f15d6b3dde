"""The C++ on its own: under the sanitizers, at AVX-512's vector width, and built for Arm."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from pdspec.device.batch import SamplingTensors
from pdspec.kernels.reference import ReferenceKernels

HERE = Path(__file__).parent
CSRC = HERE.parent.parent / "csrc"
CXX = os.environ.get("CXX", "c++")
sanitizers = pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_sanitized(tmp_path, sanitizer, *arguments):
    flags = ["-std=c++17", "-O1", "-pthread", "-w", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    run(CXX, *flags, f"-I{CSRC}", *arguments, "-o", tmp_path / "program")
    # Older thread sanitizers cannot start under the wider address randomisation of recent kernels.
    fixed = ["setarch", platform.machine(), "-R"] if shutil.which("setarch") else []
    usable = fixed and subprocess.run([*fixed, "true"], capture_output=True).returncode == 0
    return run(*(fixed if usable else []), tmp_path / "program")


def check_sampling(output, instruction_sets):
    counter = torch.arange(16)
    logits = (torch.arange(101) * 37 % 101 / 32).repeat(16, 1)
    settings = torch.tensor([[0.9, 60, 0.9, 0.05]] * 16)
    tokens = ReferenceKernels().sample(logits, SamplingTensors(settings, counter, counter))
    assert output.splitlines() == [" ".join([name, *map(str, tokens.tolist())]) for name in instruction_sets]


@sanitizers
def test_the_trie_under_sanitizers(tmp_path, sanitizer):
    names = ("ngram/trie.cpp", "ngram/propose.cpp", "ngram/corpus.cpp", "drafts/tree.cpp")
    sources = [CSRC / name for name in names]
    assert run_sanitized(tmp_path, sanitizer, HERE / "ngram_stress.cpp", *sources) == "ok\n"


@sanitizers
def test_kernels_at_the_widest_vectors_under_sanitizers(tmp_path, sanitizer):
    names = ("cpu.cpp", "delta_net.cpp", "experts.cpp", "latent.cpp", "matrices.cpp", "thread_pool.cpp", "isa/isa.cpp")
    sources = [CSRC / "kernels" / name for name in names]
    flags = ["-O0", "-DPDSPEC_ISA=portable", "-DPDSPEC_WIDE", "-DPDSPEC_PORTABLE_ONLY"]
    check_sampling(run_sanitized(tmp_path, sanitizer, *flags, HERE / "kernels_check.cpp", *sources), ["portable"])


@pytest.mark.skipif(
    not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64", "cmake"])),
    reason="needs g++-aarch64-linux-gnu, qemu-user and cmake",
)
def test_kernels_built_for_arm(tmp_path):
    compiler = "aarch64-linux-gnu-g++"
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_CXX_COMPILER={compiler}"]
    run("cmake", "-S", CSRC, "-B", tmp_path, "-DCMAKE_BUILD_TYPE=Release", *target)
    run("cmake", "--build", tmp_path, "--parallel", "2")
    program = tmp_path / "program"
    library = tmp_path / "libkernels.a"
    run(compiler, "-std=c++17", "-static", "-pthread", f"-I{CSRC}", HERE / "kernels_check.cpp", library, "-o", program)
    check_sampling(run("qemu-aarch64", "-cpu", "max", program), ["neon_dot", "neon", "portable"])
