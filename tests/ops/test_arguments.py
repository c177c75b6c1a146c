"""Bad arguments raise a ValueError that names them. CPU tensors go through the same checks as CUDA tensors."""

import math

import pytest
import torch

import fastbackend

from .batches import Batch
from .calls import CALLS, named


def other_dtype(tensor):
    swaps = {torch.bfloat16: torch.float16, torch.float32: torch.float64, torch.int32: torch.int64}
    return tensor.to(swaps.get(tensor.dtype, torch.int16))


def extra_dimension(tensor):
    return torch.stack([tensor, tensor])


def strided_elements(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def misaligned_start(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


def misaligned_rows(tensor):
    return torch.nn.functional.pad(tensor, (0, 4))[..., :-4]


def overlapping_rows(tensor):
    return tensor[:1].expand(tensor.shape)


def tokens_over_heads(tensor):
    return tensor.as_strided(tensor.shape, (tensor.shape[2], tensor.shape[2], 1))


def backwards(tensor):
    return tensor.flip(0)


def cut(dim, size):
    def change(tensor):
        return tensor.narrow(dim, 0, size)

    change.__name__ = f"dim{dim}_of_{size}"
    return change


def widened(size):
    def change(tensor):
        return tensor.new_zeros(*tensor.shape[:-1], size)

    change.__name__ = f"width_{size}"
    return change


VECTOR = [other_dtype, extra_dimension, strided_elements]
ROWS = [*VECTOR, misaligned_start, misaligned_rows]
# An op's first tensor sets the dtype and sizes, so a disagreement is the other argument's fault.
FIRST = [torch.Tensor.double, extra_dimension, strided_elements, misaligned_start, misaligned_rows]
CACHE_WRITE = [
    ("k", FIRST),
    ("v", [*ROWS, cut(0, 5), cut(1, 1), cut(2, 32)]),
    ("k_cache", [*ROWS, cut(2, 1), cut(3, 32)]),
    ("v_cache", [*ROWS, cut(0, 2), cut(1, 8), cut(2, 1), cut(3, 32)]),
    ("slots", [*VECTOR, widened(7)]),
]
NORM = [
    ("x", FIRST),
    ("weight", [*VECTOR, misaligned_start, cut(0, 568)]),
    ("eps", [-1.0, math.nan, 1e300]),
]
BAD_SCALES = [0.0, -1, math.nan, math.inf, 1e-60, 1e60]
E4M3_CACHE = [
    ("k_scale", [other_dtype, extra_dimension, *BAD_SCALES]),
    ("v_scale", [other_dtype, extra_dimension, *BAD_SCALES]),
    ("v_cache", [torch.Tensor.bfloat16, misaligned_start]),
]

# For each op: the arguments to spoil together, and the ways to. The message must name one of them.
BAD = {
    "linear": [
        ("x", [torch.Tensor.double, strided_elements, misaligned_start, misaligned_rows]),
        ("weight", [*ROWS, cut(1, 248)]),
        ("bias", [*VECTOR, cut(0, 255)]),
        ("out", [*VECTOR, overlapping_rows, cut(0, 15), cut(1, 248)]),
        ("x weight", [cut(1, 252), cut(1, 0)]),
        ("x weight bias out", [torch.Tensor.double, torch.Tensor.short]),
    ],
    "gated_linear": [("weight", [*ROWS, cut(0, 511), cut(0, 504)])],
    "paged_attention": [
        ("q", FIRST),
        ("k_cache", [*ROWS, cut(3, 64)]),
        ("v_cache", [*ROWS, cut(0, 2), cut(1, 8), cut(2, 1), cut(3, 64)]),
        ("k_cache v_cache", [cut(1, 8), cut(1, 15), cut(3, 64)]),
        ("block_table", [*VECTOR, cut(0, 2)]),
        ("query_start", [*VECTOR, cut(0, 3), backwards]),
        ("seq_lens", VECTOR),
        ("sinks", [*VECTOR, cut(0, 7)]),
        ("out", [*ROWS, overlapping_rows, tokens_over_heads, cut(0, 5), cut(1, 4), cut(2, 64)]),
        ("scale", [0.0, -1.0, math.nan, math.inf]),
        ("softcap", [0.0, -1.0, math.nan, math.inf, 1e6]),
        ("window", [0, -1]),
    ],
    "attention": [("q", [extra_dimension, cut(0, 1)]), ("k", [extra_dimension, cut(1, 49)]), ("v", [cut(2, 1)])],
    "write_kv": [*CACHE_WRITE, ("k v k_cache v_cache", [cut(-1, 60)])],
    "rope_write_kv": [
        *CACHE_WRITE,
        ("q", [*ROWS, overlapping_rows, cut(0, 5), cut(2, 32)]),
        ("positions", [*VECTOR, cut(0, 5)]),
        ("cos_sin", [*ROWS[:-1], cut(0, 0), cut(1, 24), cut(1, 0), widened(80)]),
        ("q k v k_cache v_cache cos_sin", [widened(24)]),
    ],
    "normed_rope_write_kv": [
        ("q_weight", [*VECTOR, misaligned_start, cut(0, 32)]),
        ("k_weight", [*VECTOR, misaligned_start, cut(0, 32)]),
        ("position_rows", [*VECTOR, cut(0, 8)]),
        ("positions", [*VECTOR, cut(0, 0), cut(1, 5)]),
        ("eps", [-1.0, math.nan]),
        ("weight_offset", [math.nan, 1e300]),
    ],
    "two_norms": [("input_weight", [*VECTOR, misaligned_start, cut(0, 568)]), ("weight_offset", [math.inf])],
    "rms_norm": [*NORM, ("x weight", [cut(-1, 572), cut(-1, 0), widened(16392)])],
    "add_rms_norm": [*NORM, ("residual", [*ROWS, cut(0, 4), cut(1, 568)])],
    "e4m3_linear": [
        ("x", [torch.Tensor.bfloat16, misaligned_start]),
        ("weight", [torch.Tensor.bfloat16, extra_dimension, misaligned_start, cut(1, 240)]),
        ("x weight", [cut(1, 248), cut(1, 0)]),
        ("x_scale", [other_dtype, extra_dimension, cut(0, 15), widened(3)]),
        ("weight_scale", [other_dtype, extra_dimension, cut(0, 255)]),
        ("bias", [*VECTOR, cut(0, 255)]),
        ("out", [torch.Tensor.double, overlapping_rows, cut(0, 15), cut(1, 248)]),
    ],
    "e4m3_gated_linear": [("x_scale", [cut(0, 15), widened(3)]), ("weight_scale", [cut(0, 1), widened(3)])],
    "e4m3_quantize": [("x", [*FIRST, cut(1, 568), cut(1, 0)])],
    "e4m3_rms_norm": [
        *NORM,
        ("x residual weight", [cut(-1, 568)]),
        ("scale", [other_dtype, extra_dimension, *BAD_SCALES]),
    ],
    "e4m3_attention": E4M3_CACHE,
    "e4m3_rope_write_kv": E4M3_CACHE,
}


def naming(*names):
    return pytest.raises(ValueError, match=rf"\b({'|'.join(names)})\b")


@pytest.mark.parametrize(
    ("op", "names", "change"),
    [
        pytest.param(op, names.split(), change, id=f"{op}-{names}-{getattr(change, '__name__', change)}")
        for op, rows in BAD.items()
        for names, changes in rows
        for change in changes
    ],
)
def test_bad_argument(op, names, change):
    call = CALLS[op]("cpu")
    for name in names:
        call.arguments[name] = change(call.arguments[name]) if callable(change) else change
    with naming(*names):
        call.run()


@pytest.mark.gpu
@pytest.mark.parametrize("op", named(op for op in CALLS if op != "attention"))
def test_one_tensor_on_the_cpu(op):
    call = CALLS[op]("cuda")
    if len(call.tensors) == 1:
        pytest.skip("with its one tensor on the CPU, this is a call of the reference")
    for name, tensor in call.tensors.items():
        with naming(name):
            call.op(**{**call.arguments, name: tensor.cpu()})


@pytest.mark.parametrize("op", [op for op in CALLS if "e4m3" not in op and op != "route"])
def test_fp32_runs_only_on_the_cpu(device, op):
    call = CALLS[op](device)
    call.arguments.update({name: tensor.float() for name, tensor in call.tensors.items() if tensor.is_floating_point()})
    if device == "cpu":
        assert {result.dtype for result in call.run()} == {torch.float32}
    else:
        with naming(*call.tensors):
            call.run()


@pytest.mark.parametrize(
    ("setup", "names"),
    [
        ({"size": 264}, ["head_size", "q"]),
        ({"size": 68}, ["head_size", "q"]),
        ({"heads": (7, 2)}, ["num_heads", "q"]),
        ({"heads": (2, 4)}, ["num_heads", "q"]),
        ({"page": 48}, ["k_cache"]),
        ({"size": 72, "cache_dtype": torch.float8_e4m3fn}, ["q"]),
        ({"cache_dtype": torch.float8_e5m2}, ["k_cache"]),
        ({"k_scale": 2.0}, ["k_scale"]),
    ],
    ids=str,
)
def test_unsupported_attention_shape(setup, names):
    batch = Batch("cpu", [(1, 100)], **setup)
    with naming(*names):
        batch.run()


@pytest.mark.parametrize("page", [1, 8, 48])
def test_any_page_size_will_do_for_one_page_a_request(device, page):
    Batch(device, [(1, page), (1, 1)], page=page).check()


@pytest.mark.parametrize(
    ("name", "value"),
    [("num_tokens", -1), ("num_heads", 0), ("num_kv_heads", 0), ("num_kv_heads", 3), ("head_size", 0), ("window", 0)],
)
def test_bad_plan_argument(name, value):
    batch = Batch("cpu", [(1, 20)])
    arguments = {"num_tokens": 1, "num_heads": 8, "num_kv_heads": 2, "head_size": 128, name: value}
    with naming(name):
        fastbackend.plan_attention(batch.query_start, batch.seq_lens, **arguments, out=batch.empty_plan())


@pytest.mark.parametrize(
    ("field", "other"),
    [
        ("num_tokens", {"padding": 1}),
        ("num_requests", {"requests": [(2, 20)]}),
        ("num_heads", {"heads": (4, 2)}),
        ("num_kv_heads", {"heads": (8, 4)}),
        ("head_size", {"size": 64}),
        ("causal", {"causal": False}),
        ("window", {"window": 8}),
    ],
)
def test_plan_for_another_batch(field, other):
    setup = {"device": "cpu", "requests": [(1, 20), (1, 5)]}
    plan = Batch(**setup).plan()
    with pytest.raises(ValueError, match=f"plan was made for {field}="):
        Batch(**setup | other).run(plan=plan)


@pytest.mark.parametrize("name", ["x", "weight"])
def test_output_that_is_an_input(name):
    call = CALLS["linear"]("cpu", m=64, n=64, k=64)
    with naming("out"):
        call.op(**{**call.arguments, "out": call.arguments[name]})


def test_output_may_share_a_buffer_with_x_but_no_element(device):
    buffer = torch.ones(9, 128, dtype=torch.bfloat16, device=device)
    x, weight = buffer[:8, :64], buffer.new_ones(64, 64)
    for out in buffer[:8, 32:96], buffer[1:, :64]:
        with naming("out"):
            fastbackend.linear(x, weight, out=out)
    assert (fastbackend.linear(x, weight, out=buffer[:8, 64:]) == 64).all()


@pytest.mark.parametrize(
    ("op", "written", "read"),
    [
        ("paged_attention", "out", "q"),
        ("paged_attention", "out", "k_cache"),
        ("paged_attention", "out", "sinks"),
        ("paged_attention", "out", "block_table"),
        ("write_kv", "k_cache", "k"),
        ("write_kv", "v_cache", "slots"),
        ("write_kv", "v_cache", "k_cache"),
        ("rope_write_kv", "q", "k"),
        ("rope_write_kv", "q", "v_cache"),
        ("rope_write_kv", "k_cache", "cos_sin"),
        ("normed_rope_write_kv", "q", "k_weight"),
    ],
)
def test_output_that_overlaps_an_input(op, written, read):
    call = CALLS[op]("cpu")
    memory = torch.zeros(call.arguments[written].nbytes + call.arguments[read].nbytes, dtype=torch.uint8)
    for name, start in (written, 16), (read, 0):
        tensor = call.arguments[name]
        call.arguments[name] = memory[start:][: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    with pytest.raises(ValueError, match=f"{written} must not share memory with {read}"):
        call.run()


def test_one_cache_for_both_keys_and_values():
    call = CALLS["write_kv"]("cpu")
    with naming("v_cache"):
        call.op(**{**call.arguments, "v_cache": call.arguments["k_cache"]})


def test_plan_that_was_never_filled():
    batch = Batch("cpu", [(1, 20)])
    with naming("plan"):
        batch.run(plan=batch.empty_plan())


@pytest.mark.parametrize("buffer", ["work", "scratch"])
def test_short_plan_is_refused_before_any_launch(device, buffer):
    batch = Batch(device, [(1, 3072)], (64, 4), size=256)
    plan = batch.plan()
    setattr(plan, buffer, getattr(plan, buffer)[:16])
    launches = fastbackend.launch_counts()
    with naming("plan", buffer):
        batch.plan(out=plan)
    with naming("plan", buffer):
        batch.run(plan=plan)
    assert fastbackend.launch_counts() == launches
