"""Turns a launch that the library's host code would make into sentryward's description of it."""

import ctypes
import struct
from itertools import accumulate

import numpy as np

# Each tensor gets a made-up address, by which it is found again among the kernel's parameters.
FIRST_ADDRESS, SPACING = 0x7E57 << 48, 1 << 40


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_char_p),
        *((name, ctypes.c_int) for name in ("blocks", "threads", "shared_bytes", "cluster")),
        ("params_bytes", ctypes.c_size_t),
        ("params", ctypes.c_int64 * 256),
    )


def addresses(names):
    return (ctypes.c_void_p * len(names))(*(FIRST_ADDRESS + i * SPACING for i in range(len(names))))


def tensor_map(words):
    sizes, strides, box = words[1:5], words[5:9], words[9:13]
    return {
        "element_type": "bf16",
        "rank": 4,
        "global_shape": sizes,
        "global_strides_bytes": [16 if size == 1 else 2 * stride for size, stride in zip(sizes, strides, strict=True)][
            1:
        ],
        "box_shape": box,
        "element_strides": [1] * 4,
        "swizzle": "128B" if box[0] == 64 else "64B",
        "interleave": "none",
        "oob_fill": "zero",
    }


def describe(launch, names, contents):
    """A name of None stands for a null pointer. `contents` has the integers of each tensor that steers the kernel."""
    fields = {"declarations": [], "arguments": [], "tma_descriptors": [], "shape_arrays": []}
    words, at = launch.params[: launch.params_bytes // 8], 0
    while at < len(words):
        place = {"parameter": 0, "offset": 8 * at}
        index, offset = divmod(abs(words[at]) - FIRST_ADDRESS, SPACING)
        if not 0 <= index < len(names):
            for half, value in enumerate(struct.unpack("2I", struct.pack("q", words[at]))):
                fields["arguments"].append({**place, "offset": 8 * at + 4 * half, "type": "u32", "value": value})
        elif words[at] < 0:
            fields["tma_descriptors"].append({**place, "object": names[index], **tensor_map(words[at : at + 16])})
            at += 15
        elif names[index] is None:
            fields["arguments"].append({**place, "type": "pointer", "value": None})
        else:
            name = f"{names[index]}+{offset}" if offset else names[index]
            fields["declarations"].append({**place, "type": "pointer", "space": "global", "object": name})
            if name in contents:
                fields["shape_arrays"].append({**place, "element_type": "u32", "shapes": [contents[name]]})
        at += 1
    return {
        "schema": "spverify.kernel-input/v1",
        "entry": launch.kernel.decode(),
        "launch": {
            "grid_dim": [launch.blocks, 1, 1],
            "block_dim": [launch.threads, 1, 1],
            "cluster_dim": [launch.cluster, 1, 1],
            "dynamic_shared_bytes": launch.shared_bytes,
        },
        **fields,
    }


def gemm(recorder, sms, m, n, k, bias=False, gated=False, padding=0):
    launch, names = Launch(), ["x", "weight", "bias" if bias else None, "out"]
    recorder.record_gemm(ctypes.byref(launch), addresses(names), sms, m, n, k, n // (1 + gated) + padding, gated)
    return describe(launch, names, {})


def attention(recorder, q_lens, kv_lens, size, sms=1, heads=4, page=64, window=0):
    """A causal batch with one KV head, whose pages are in reverse order. Also returns the number of its items."""
    launch, names = Launch(), ["q", "k", "v", "block_table", "out", "lse", "sinks", "work", "scratch"]
    columns = -(-max(kv_lens) // page)
    starts, lengths = np.array([0, *accumulate(q_lens)], np.int32), np.array(kv_lens, np.int32)
    work = np.zeros(1 << 18, np.uint32)
    used = recorder.record_attention(
        ctypes.byref(launch), addresses(names), sms, len(q_lens), starts.ctypes, lengths.ctypes, heads, size, page,
        columns, window, 8 * 256 * (size + 1), work.ctypes, work.nbytes,
    )  # fmt: skip
    work = work[len(work) // 2 :]
    table = list(reversed(range(len(q_lens) * columns)))
    return describe(launch, names, {"work": work[: used // 4].tolist(), "block_table": table}), work[0]
