"""Each C++ operation, on each instruction set that this machine has, against the reference and against itself."""

import pytest
import torch
from torch.testing import assert_close

from pdspec import _kernels
from pdspec.core.rope_config import RopeConfig
from pdspec.kernels.eager_attention import eager_attention
from pdspec.kernels.interface import Rotary
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.layers.rope import rope_table
from tests.support.strided import through_every_kernel
from tests.support.tensors import free_pages_before_windows, make_forward_batch, make_kv, random_tree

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
@pytest.mark.parametrize("gate", [None, "silu", "gelu_tanh"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 19), (200, 1100)])
def test_linear(isa, native, dtype, gate, outputs, inputs):
    weight = (torch.randn(2 * outputs if gate else outputs, inputs) * inputs**-0.5).to(dtype)
    for bias in (None, torch.randn(len(weight)).to(dtype)):
        for num_tokens in (1, 2, 3, 7, 13, 130):
            x = torch.randn(num_tokens, inputs)
            rounded = x.bfloat16().float() if (isa, dtype) == ("avx512_bf16", torch.bfloat16) else x
            expected = reference.linear(rounded, reference.pack(weight, bias, gate))
            assert_close(native.linear(x, native.pack(weight, bias, gate)), expected, atol=3e-5, rtol=1e-4)


@dtypes
def test_a_product_has_the_same_bits_in_any_batch_on_any_threads(isa, dtype):
    weight = torch.randn(333, 700).to(dtype)
    x = torch.randn(110, 700)
    alone = NativeKernels(1, isa)
    packed = alone.pack(weight)
    expected = torch.cat([alone.linear(token[None], packed) for token in x])
    for threads in (2, 5):
        kernels = NativeKernels(threads, isa)
        for num_tokens in (*range(1, 15), 110):
            assert torch.equal(kernels.linear(x[:num_tokens], kernels.pack(weight)), expected[:num_tokens])


@dtypes
def test_embedding_reads_the_packed_head(native, dtype):
    weight = torch.randn(75, 24).to(dtype)
    weight[0, :3] = torch.tensor([6e-8, -3e-5, 65000])  # subnormal and large in fp16
    tokens = torch.randperm(75)
    packed = native.pack(weight)
    native.pack(-weight)  # the next in memory, which must not overlap it
    assert torch.equal(native.embed(packed, tokens), weight[tokens].float())


def test_gelu_is_right_far_from_zero(native):
    x = torch.cat([torch.linspace(-12, 12, 97), torch.tensor([-1e15, -300, 300, 1e15])])
    identity_and_one = native.pack(torch.eye(2), gate="gelu_tanh")
    actual = native.linear(torch.stack([x, torch.ones_like(x)], 1), identity_and_one)
    assert_close(actual[:, 0], torch.nn.functional.gelu(x, approximate="tanh"))


def test_an_unknown_gate_is_refused():
    for kernels in (NativeKernels(1), reference):
        with pytest.raises(ValueError, match="no kernel has the gate 'relu'"):
            kernels.pack(torch.eye(2), gate="relu")


def test_scale_works_in_place(native):
    x = torch.randn(21, 77)
    expected = x * 0.22
    assert native.scale(x, 0.22) is x
    assert torch.equal(x, expected)


def test_attention_takes_a_scale(native):
    kv = long_kv(60)
    batch = make_forward_batch(kv, (0, 30, [0] * 9, random_tree(9)))
    q = torch.randn(9, 2 * 3 * 24)
    expected = reference.attention(q * 0.05 * 24**0.5, batch, kv, 0)
    for attention in (native.attention, reference.attention, eager_attention):
        assert_close(attention(q, batch, kv, 0, scale=0.05), expected)


def test_norm_adds_in_place(native):
    x = torch.randn(21, 77)
    add = torch.randn(21, 77)
    weight = torch.randn(77)
    assert_close(native.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5))
    residual = x.clone()
    assert_close(native.rms_norm(residual, weight, 1e-5, add), reference.rms_norm(x + add, weight, 1e-5))
    assert torch.equal(residual, x + add)


@dtypes
@pytest.mark.parametrize(
    ("heads", "group", "head_dim", "page_size", "window"),
    [(2, 3, 64, 16, 0), (1, 1, 128, 5, 0), (2, 2, 10, 4, 0), (1, 7, 16, 4, 9), (2, 1, 32, 16, 50), (1, 2, 256, 4, 9)],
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
        batch = make_forward_batch(caches[0], *runs)
        qkv = torch.randn(len(batch.tokens), heads * (group + 2) * head_dim)
        q, expected = (
            k.rope_and_store(qkv, batch, rotary, kv, 1) for k, kv in zip((native, reference), caches, strict=True)
        )
        assert_close(q, expected)
        assert_close(caches[0].data, caches[1].data)
        results = [k.attention(q, batch, caches[0], 1, window) for k in (native, reference)]
        assert_close(*results, atol=2e-5, rtol=1e-4)


@dtypes
def test_stored_values_round_as_torch_does(native, dtype):
    kv = make_kv(1, 1, 256, dtype)
    qkv = torch.randn(30, 768) * 10 ** torch.linspace(-9, 4, 30)[:, None]
    batch = make_forward_batch(kv, (0, 0, [0] * 30))
    native.rope_and_store(qkv, batch, Rotary(torch.zeros(30, 256)), kv, 0)
    assert torch.equal(kv.data[batch.slots // 4, 0, 0, 1, batch.slots % 4], qkv[:, 512:].to(dtype))


@pytest.mark.parametrize("window", [0, 20])
def test_a_draft_token_has_the_bits_that_it_would_have_in_a_plain_sequence(native, window):
    rotary = Rotary(rope_table(RopeConfig("default", 1e4), 32, 200))
    kv = make_kv(2, 1, 32, torch.bfloat16)
    prompt = torch.randn(29, 256)
    nodes = torch.randn(40, 256)
    parents = random_tree(40)

    def attend(qkv, run):
        batch = make_forward_batch(kv, run)
        return native.attention(native.rope_and_store(qkv, batch, rotary, kv, 0), batch, kv, 0, window)

    attend(prompt, (0, 0, [0] * 29))
    in_tree = attend(nodes, (0, 29, [0] * 40, parents))
    for node in range(40):
        path = [node]
        while path[0]:
            path.insert(0, parents[path[0]])
        plain = attend(torch.cat([prompt, nodes[path]]), (1, 0, [0] * (29 + len(path))))
        assert torch.equal(plain[-1], in_tree[node])


PART = 1024  # attention cuts a token's keys at the multiples of this
windows = pytest.mark.parametrize("window", [0, 20, PART + 30])


def long_kv(tokens, heads=2, dtype=torch.bfloat16):
    kv = make_kv(heads, 1, 24, dtype, page_size=12, pages_each=tokens // 12 + 1)
    kv.data.normal_()
    return kv


@windows
def test_attention_over_several_parts(native, window):
    kv = long_kv(3 * PART)
    batch = make_forward_batch(
        kv, (0, 2 * PART - 9, [0] * 64, random_tree(64)), (1, PART - 9, [0] * 40), (2, 3 * PART - 1, [0])
    )
    q = torch.randn(len(batch.tokens), 2 * 3 * 24)
    q[::2] *= 30  # so that one part outweighs the others by more than a float can hold
    expected = reference.attention(q, batch, kv, 0, window)
    assert_close(native.attention(q, batch, kv, 0, window), expected, atol=1e-4, rtol=1e-4)


@windows
@pytest.mark.parametrize("start", [PART - 20, 3 * PART - 20])
def test_a_long_prompt_has_the_same_bits_in_any_chunks_and_batch_on_any_threads(isa, window, start):
    kv = long_kv(4 * PART)
    q = torch.randn(70, 2 * 3 * 24)

    def attend(kernels, first, count, others=()):
        batch = make_forward_batch(kv, (0, start + first, [0] * count), *others)
        queries = torch.randn(len(batch.tokens), q.shape[1])
        queries[:count] = q[first : first + count]
        return kernels.attention(queries, batch, kv, 0, window)[:count]

    alone = NativeKernels(1, isa)
    expected = torch.cat([attend(alone, token, 1) for token in range(70)])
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
    tree = make_forward_batch(kv, (0, start, [0] * 64, parents))
    q = torch.randn(64, 2 * 3 * 24)
    in_tree = NativeKernels(5, isa).attention(q, tree, kv, 0, window)
    alone = NativeKernels(1, isa)
    assert torch.equal(alone.attention(q, tree, kv, 0, window), in_tree)

    kv.data[kv.page_table[1]] = kv.data[kv.page_table[0]]
    paths = [[0]]
    for node in range(1, 64):
        paths.append([*paths[parents[node]], node])
    for node, path in enumerate(paths):
        alone.copy_slots(kv, tree.slots[path], make_forward_batch(kv, (1, start, path)).slots)
        step = make_forward_batch(kv, (1, start + len(path) - 1, [0]))
        assert torch.equal(alone.attention(q[node : node + 1], step, kv, 0, window)[0], in_tree[node])


@pytest.mark.parametrize("window", [1, 3, 20, PART + 30])
def test_pages_before_the_window_may_be_freed(native, window):
    kv = make_kv(2, 1, 24, torch.bfloat16, page_size=3, pages_each=PART)
    kv.data.normal_()
    for start in range(2 * PART + 20, 2 * PART + 52, 5):  # so that windows begin all over a panel of keys
        runs = [(0, start, [0]), (1, start + 1, [0] * 9, random_tree(9)), (2, start - 40, [0] * 20)]
        batch = make_forward_batch(kv, *runs)
        freed = free_pages_before_windows(kv, batch, window)
        q = torch.randn(len(batch.tokens), 2 * 3 * 24)
        assert torch.equal(native.attention(q, batch, freed, 0, window), native.attention(q, batch, kv, 0, window))


@pytest.mark.parametrize("attention", [reference.attention, eager_attention], ids=["reference", "eager"])
def test_pytorchs_attention_ignores_freed_pages_too(attention):
    kv = long_kv(120)
    batch = make_forward_batch(kv, (0, 70, [0]), (1, 55, [0] * 9, random_tree(9)), (2, 40, [0] * 20))
    freed = free_pages_before_windows(kv, batch, 20)
    q = torch.randn(len(batch.tokens), 2 * 3 * 24)
    assert torch.equal(attention(q, batch, freed, 0, 20), attention(q, batch, kv, 0, 20))


def test_a_long_request_is_shared_among_more_tasks_than_kv_heads():
    kv = long_kv(16 * PART)
    kernels = NativeKernels(4)

    def tasks(*runs):
        batch = make_forward_batch(kv, *runs)
        before = kernels._cpu.tasks_run
        kernels.attention(torch.randn(len(batch.tokens), 2 * 3 * 24), batch, kv, 0)
        return kernels._cpu.tasks_run - before

    long = (0, 16 * PART - 1, [0])
    short = [(1 + request % 2, 300, [0]) for request in range(64)]
    assert tasks(short[0]) == 2
    assert tasks(long) == 2 * (16 + 1)  # for each KV head, its parts and their merging
    assert tasks(*short, long) == tasks(*short) + tasks(long)
    # A large chunk has tasks enough in its blocks of 16 tokens, so it stores no part's result.
    assert tasks((0, 2 * PART, [0] * 256)) == 2 * 16


def test_copy_slots_moves_a_path_down(native):
    caches = [make_kv(2, 3, 8, torch.bfloat16) for _ in range(2)]
    caches[1].data.copy_(caches[0].data.normal_())
    before = caches[0].data.clone()
    for kernels, kv in zip((native, reference), caches, strict=True):
        kernels.copy_slots(kv, torch.tensor([[5, 7, 8, 13]]), torch.tensor([[5, 6, 7, 8]]))
    assert torch.equal(caches[0].data, caches[1].data)
    assert torch.equal(caches[0].data[1, :, :, :, 3], before[2, :, :, :, 0])


def test_views_of_any_strides_are_read_and_written_through(native):
    actual = through_every_kernel(native, strided=True)
    assert_close(actual, through_every_kernel(native, strided=False), atol=0, rtol=0)
    assert_close(actual, through_every_kernel(reference, strided=True), atol=1e-4, rtol=1e-4)


def test_shapes_that_a_kernel_would_overrun_are_refused():
    native = NativeKernels(1)
    kv = make_kv(1, 1, 8, torch.float32)
    x = torch.zeros(3, 8)
    with pytest.raises(ValueError, match=r"\[tokens, features\], not \[3, 2, 4\]"):
        native.scale(x.view(3, 2, 4), 2.0)
    with pytest.raises(ValueError, match=r"weight of shape \[4\]"):
        native.rms_norm(x, torch.ones(4), 1e-5)
    with pytest.raises(ValueError, match=r"parts of \[3, 2\] tokens"):
        native.join(x, x[:2])
    with pytest.raises(ValueError, match="3 tokens do not match a batch of 2"):
        native.attention(x, make_forward_batch(kv, (0, 0, [0, 0])), kv, 0)
    with pytest.raises(RuntimeError, match="expanded size"):
        native.add(x, x[:2])


def test_a_tensor_of_the_wrong_type_is_refused(native):
    with pytest.raises(TypeError, match="float32"):
        native.linear(torch.zeros(1, 4, dtype=torch.float16), native.pack(torch.zeros(4, 4)))
