"""Each C++ operation, on each instruction set that this machine has, against the reference and against itself."""

import pytest
import torch
from torch.testing import assert_close

from pdspec import _kernels
from pdspec.core.model_config import RopeConfig
from pdspec.kernels.interface import Rotary
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.layers.rope import rope_table
from tests.support.tensors import make_kv, make_rows, random_tree

reference = ReferenceKernels()
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@pytest.fixture(params=_kernels.Cpu.instruction_sets())
def isa(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def native(isa):
    return NativeKernels(2, isa)


@dtypes
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 19), (200, 1100)])
def test_linear(isa, native, dtype, gated, outputs, inputs):
    weight = (torch.randn(outputs * (1 + gated), inputs) * inputs**-0.5).to(dtype)
    for bias in (None, torch.randn(len(weight)).to(dtype)):
        for rows in (1, 2, 3, 7, 13, 130):
            x = torch.randn(rows, inputs)
            rounded = x.bfloat16().float() if (isa, dtype) == ("avx512_bf16", torch.bfloat16) else x
            expected = reference.linear(rounded, reference.pack(weight, bias, gated))
            assert_close(native.linear(x, native.pack(weight, bias, gated)), expected, atol=3e-5, rtol=1e-4)


@dtypes
def test_a_product_has_the_same_bits_in_any_batch_on_any_threads(isa, dtype):
    weight, x = torch.randn(333, 700).to(dtype), torch.randn(110, 700)
    alone = NativeKernels(1, isa)
    packed = alone.pack(weight)
    expected = torch.cat([alone.linear(row[None], packed) for row in x])
    for threads in (2, 5):
        kernels = NativeKernels(threads, isa)
        for rows in (*range(1, 15), 110):
            assert torch.equal(kernels.linear(x[:rows], kernels.pack(weight)), expected[:rows])


@dtypes
def test_embedding_reads_the_packed_head(native, dtype):
    weight = torch.randn(75, 24).to(dtype)
    weight[0, :3] = torch.tensor([6e-8, -3e-5, 65000])  # subnormal and large in fp16
    tokens = torch.randperm(75)
    packed = native.pack(weight)
    native.pack(-weight)  # the next in memory, which must not overlap it
    assert torch.equal(native.embed(packed, tokens), weight[tokens].float())


def test_norm_adds_in_place(native):
    x, add, weight = torch.randn(21, 77), torch.randn(21, 77), torch.randn(77)
    assert_close(native.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5))
    stream = x.clone()
    assert_close(native.rms_norm(stream, weight, 1e-5, add), reference.rms_norm(x + add, weight, 1e-5))
    assert torch.equal(stream, x + add)


@dtypes
@pytest.mark.parametrize(
    ("heads", "group", "head_dim", "page_size", "window"),
    [(2, 3, 64, 16, 0), (1, 1, 128, 5, 0), (2, 2, 10, 4, 0), (1, 7, 16, 4, 9), (2, 1, 32, 16, 50)],
)
def test_rope_and_attention_on_prompts_and_trees(native, dtype, heads, group, head_dim, page_size, window):
    caches = [make_kv(heads, 2, head_dim, dtype, page_size) for _ in range(2)]
    norms = (torch.rand(head_dim) + 0.5, torch.rand(head_dim) + 0.5, 1e-6) if group == 2 else ()
    rotary = Rotary(rope_table(RopeConfig("default", 1e4), head_dim, 200), *norms)
    steps = [
        [(0, 0, [0] * 70), (1, 0, [0]), (2, 0, [0] * 32)],
        [(2, 32, [0] * 9, random_tree(9)), (1, 1, [0] * 20), (0, 70, [0] * 64, random_tree(64))],
    ]
    for runs in steps:
        rows = make_rows(caches[0], *runs)
        qkv = torch.randn(len(rows.tokens), heads * (group + 2) * head_dim)
        q, expected = (
            k.rope_and_store(qkv, rows, rotary, kv, 1) for k, kv in zip((native, reference), caches, strict=True)
        )
        assert_close(q, expected)
        assert_close(caches[0].data, caches[1].data)
        results = [k.attention(q, rows, caches[0], 1, window) for k in (native, reference)]
        assert_close(*results, atol=2e-5, rtol=1e-4)


@dtypes
def test_stored_values_round_as_torch_does(native, dtype):
    kv = make_kv(1, 1, 256, dtype)
    qkv = torch.randn(30, 768) * 10 ** torch.linspace(-9, 4, 30)[:, None]
    rows = make_rows(kv, (0, 0, [0] * 30))
    native.rope_and_store(qkv, rows, Rotary(torch.zeros(30, 256)), kv, 0)
    assert torch.equal(kv.data[rows.slots // 4, 0, 0, 1, rows.slots % 4], qkv[:, 512:].to(dtype))


@pytest.mark.parametrize("window", [0, 20])
def test_a_guess_has_the_bits_that_it_would_have_in_a_plain_sequence(native, window):
    rotary = Rotary(rope_table(RopeConfig("default", 1e4), 32, 200))
    kv, prompt, nodes, parents = (
        make_kv(2, 1, 32, torch.bfloat16),
        torch.randn(29, 256),
        torch.randn(40, 256),
        random_tree(40),
    )

    def attend(qkv, run):
        rows = make_rows(kv, run)
        return native.attention(native.rope_and_store(qkv, rows, rotary, kv, 0), rows, kv, 0, window)

    attend(prompt, (0, 0, [0] * 29))
    in_tree = attend(nodes, (0, 29, [0] * 40, parents))
    for node in range(40):
        path = [node]
        while path[0]:
            path.insert(0, parents[path[0]])
        plain = attend(torch.cat([prompt, nodes[path]]), (1, 0, [0] * (29 + len(path))))
        assert torch.equal(plain[-1], in_tree[node])


PART = 1024  # attention cuts a row's keys at the multiples of this
windows = pytest.mark.parametrize("window", [0, 20, PART + 30])


def long_kv(tokens, heads=2, dtype=torch.bfloat16):
    kv = make_kv(heads, 1, 24, dtype, page_size=12, pages_each=tokens // 12 + 1)
    kv.data.normal_()
    return kv


@windows
def test_attention_over_several_parts(native, window):
    kv = long_kv(3 * PART)
    rows = make_rows(kv, (0, 2 * PART - 9, [0] * 64, random_tree(64)), (1, PART - 9, [0] * 40), (2, 3 * PART - 1, [0]))
    q = torch.randn(len(rows.tokens), 2 * 3 * 24)
    q[::2] *= 30  # so that one part outweighs the others by more than a float can hold
    expected = reference.attention(q, rows, kv, 0, window)
    assert_close(native.attention(q, rows, kv, 0, window), expected, atol=1e-4, rtol=1e-4)


@windows
@pytest.mark.parametrize("start", [PART - 20, 3 * PART - 20])
def test_a_long_prompt_has_the_same_bits_in_any_chunks_and_batch_on_any_threads(isa, window, start):
    kv = long_kv(4 * PART)
    q = torch.randn(70, 2 * 3 * 24)

    def attend(kernels, first, count, others=()):
        rows = make_rows(kv, (0, start + first, [0] * count), *others)
        batch = torch.randn(len(rows.tokens), q.shape[1])
        batch[:count] = q[first : first + count]
        return kernels.attention(batch, rows, kv, 0, window)[:count]

    alone = NativeKernels(1, isa)
    expected = torch.cat([attend(alone, row, 1) for row in range(70)])
    neighbours = [(1, 4 * PART - 50, [0] * 50), (2, 5, [0])]
    for kernels in (alone, NativeKernels(2, isa), NativeKernels(5, isa)):
        for first, count in ((0, 70), (13, 9), (19, 1), (20, 1), (37, 20)):
            for others in ((), neighbours):
                assert torch.equal(attend(kernels, first, count, others), expected[first : first + count])


@windows
@pytest.mark.parametrize("start", [PART - 64, PART - 12, PART - 1, PART, 2 * PART - 5, 2 * PART + 15])
def test_a_tree_across_a_cut_has_the_bits_of_plain_decoding(isa, window, start):
    """A node's slot can lie past a cut while its place in the sequence is before it."""
    kv = long_kv(3 * PART)
    parents = random_tree(64)
    tree = make_rows(kv, (0, start, [0] * 64, parents))
    q = torch.randn(64, 2 * 3 * 24)
    in_tree = NativeKernels(5, isa).attention(q, tree, kv, 0, window)
    alone = NativeKernels(1, isa)
    assert torch.equal(alone.attention(q, tree, kv, 0, window), in_tree)

    kv.data[kv.page_table[1]] = kv.data[kv.page_table[0]]
    paths = [[0]]
    for node in range(1, 64):
        paths.append([*paths[parents[node]], node])
    for node, path in enumerate(paths):
        alone.copy_slots(kv, tree.slots[path], make_rows(kv, (1, start, path)).slots)
        step = make_rows(kv, (1, start + len(path) - 1, [0]))
        assert torch.equal(alone.attention(q[node : node + 1], step, kv, 0, window)[0], in_tree[node])


def test_a_long_request_is_shared_among_more_tasks_than_kv_heads():
    kv = long_kv(16 * PART)
    kernels = NativeKernels(4)

    def tasks(*runs):
        rows = make_rows(kv, *runs)
        before = kernels._cpu.tasks_run
        kernels.attention(torch.randn(len(rows.tokens), 2 * 3 * 24), rows, kv, 0)
        return kernels._cpu.tasks_run - before

    long = (0, 16 * PART - 1, [0])
    short = [(1 + request % 2, 300, [0]) for request in range(64)]
    assert tasks(short[0]) == 2
    assert tasks(long) == 2 * (16 + 1)  # for each KV head, its parts and their merging
    assert tasks(*short, long) == tasks(*short) + tasks(long)
    # A large chunk has tasks enough in its blocks of 16 rows, so it stores no part's result.
    assert tasks((0, 2 * PART, [0] * 256)) == 2 * 16


def test_copy_slots_moves_a_path_down(native):
    caches = [make_kv(2, 3, 8, torch.bfloat16) for _ in range(2)]
    caches[1].data.copy_(caches[0].data.normal_())
    before = caches[0].data.clone()
    for kernels, kv in zip((native, reference), caches, strict=True):
        kernels.copy_slots(kv, torch.tensor([[5, 7, 8, 13]]), torch.tensor([[5, 6, 7, 8]]))
    assert torch.equal(caches[0].data, caches[1].data)
    assert torch.equal(caches[0].data[1, :, :, :, 3], before[2, :, :, :, 0])


def test_a_tensor_of_the_wrong_type_is_refused(native):
    with pytest.raises(TypeError, match="float32"):
        native.linear(torch.zeros(1, 4, dtype=torch.float16), native.pack(torch.zeros(4, 4)))
