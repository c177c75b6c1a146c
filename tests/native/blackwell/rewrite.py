"""The few changes that the compiled PTX needs before sentryward can follow it."""

import re
from collections import defaultdict
from itertools import pairwise


def substitute(ptx, pattern, replacement):
    changed, count = re.subn(pattern, replacement, ptx)
    assert count, f"the PTX no longer has {pattern}"
    return changed


def respell(ptx):
    """The same program. sentryward 0.1.1 misreads a predicate named without % in an election or a wait."""
    ptx = substitute(
        ptx,
        r"\.pred p; elect\.sync _\|p, (\w+); selp\.b32 (%r\d+), 1, 0, p;",
        r".pred %elected; elect.sync _|%elected, \1; selp.b32 \2, 1, 0, %elected;",
    )
    ptx = substitute(
        ptx,
        r"\{ \.reg \.pred p; (mbarrier\.try_wait\S+) p, (.*?); selp\.b32 (%r\d+), 1, 0, p; \}\s+// end inline asm\s+"
        r"setp\.eq\.\w32\s+(%p\d+), \3, 0;\s+@\4 bra",
        r"\1 \4, \2;\n\n\n@!\4 bra",
    )
    assert "p; mbarrier" not in ptx, "a wait has a form that sentryward would ignore"
    return ptx


def grant_cancellations(ptx, description, resident):
    """Launch only `resident` CTAs, and let them cancel the others in turn.

    sentryward refuses every request. In its place goes a store of the next block's index that signals the same barrier:
    an asynchronous one to both CTAs of a pair, or a plain one in a lone CTA, where the same thread reads it.
    """
    launch = description["launch"]
    blocks, launch["grid_dim"][0] = launch["grid_dim"][0], resident
    if launch["cluster_dim"][0] == 1:
        stores = r"st.shared.b32 [\1], %next; mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [\2], 16;"
    else:
        stores = "".join(
            rf"mapa.shared::cluster.u32 %to, \1, {rank}; mapa.shared::cluster.u32 %signal, \2, {rank}; "
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%to], {%next, 0, 0, 0}, [%signal]; "
            for rank in (0, 1)
        )
    ptx = substitute(
        ptx,
        r"\.reg \.b64\s+%rd<\d+>;\n",
        r"\g<0>.reg .b32 %next, %to, %signal; .reg .pred %left; mov.u32 %next, %ctaid.x;",
    )
    ptx = substitute(
        ptx,
        r"clusterlaunchcontrol\.try_cancel\S+ \[(%r\d+)\], \[(%r\d+)\];",
        f"add.s32 %next, %next, {resident}; setp.lt.s32 %left, %next, {blocks}; selp.b32 %next, %next, -1, %left; "
        + stores,
    )
    return substitute(
        ptx, r"\{ .* ld\.shared\.b128 a, (\[%r\d+\]);.*get_first_ctaid\S+ (%r\d+), a; \}", r"ld.shared.s32 \2, \1;"
    )


def constant_slope(ptx, description):
    """SiLU's slope, 0 times a finite square plus -log2(e), as the literal by which sentryward knows an exponential."""
    minus_log2_e = 0xBFB8AA3B
    assert (minus_log2_e, 0) in pairwise(argument["value"] for argument in description["arguments"])
    square = r"(min\.f32\s+(%f\d+), %f\d+, 0f5F800000;.*?)fma\.rn\.f32\s+(%f\d+), %f\d+, \2, %f\d+;"
    return substitute(ptx, re.compile(square, re.DOTALL), rf"\1mov.f32 \3, 0f{minus_log2_e:X};")


def never_merge(ptx):
    """Every piece of a split tile takes itself for the first to finish: sentryward cannot branch on an atomic."""
    ptx = substitute(
        ptx, r"\{ .* bar\.red\.or\.pred q, (.*), p; selp\.b32 (%r\d+),.*\}", r"bar.sync \1; mov.u32 \2, 0;"
    )
    return substitute(ptx, r"atom\.acq_rel\.gpu\.global\.inc\.u32 (%r\d+),.*;", r"mov.u32 \1, 0;")


def always_rescale(ptx):
    """Of all comparisons of floats only "not equal" holds. Each step then rescales the output."""
    ptx = substitute(ptx, r"setp\.neu\.f32\s+(%p\d+),.*;", r"setp.eq.u32 \1, 0, 0;")
    return substitute(ptx, r"setp\.\w+\.f32\s+(%p\d+),.*;", r"setp.ne.u32 \1, 0, 0;")


REGISTER = re.compile(r"%[a-z]+\d+")
PURE = re.compile(
    r"\t(?P<op>(mov|add|sub|mul|fma|max|neg|ex2|lg2|rcp|cvt|selp|setp|shl)\.\S+)\s+"
    r"(?P<to>%[a-z]+\d+|\{.*?\}),(?P<of>[^;]*);$"
)


def without_arithmetic(ptx, entry):
    """The kernel `entry` alone, less its floating-point arithmetic and all that only feeds it. Line numbers stay.

    Every access, barrier and branch is kept. Following 128 exponentials in each thread takes sentryward minutes.
    """
    lines, kept, sources, live = ptx.split("\n"), {}, defaultdict(list), []
    current = None
    for number, line in enumerate(lines):
        if ".entry" in line:
            current = entry in line
        if current is not False or line.startswith(".extern"):
            pure = PURE.match(line)
            if not pure:
                kept[number] = line
                live += REGISTER.findall(line)
            elif pure["op"].startswith("setp") or not re.search(r"f32|f16", pure["op"]):
                for register in REGISTER.findall(pure["to"]):
                    sources[register].append((number, REGISTER.findall(pure["of"])))
    while live:
        for number, registers in sources.pop(live.pop(), []):
            kept[number] = lines[number]
            live += registers
    return "\n".join(kept.get(number, "") for number in range(len(lines)))


def first_columns(ptx):
    """A load or store of 16 columns of TMEM touches only the first. All that lies there starts at a multiple of 16."""
    return substitute(ptx, r"(32x32b)\.x16(\.b32 .*?\{%\w+),.*?\}", r"\1.x1\2}")
