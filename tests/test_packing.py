"""What loaders and other programs can do with a parameter whose values are packed. No engine is needed."""

import copy
import io
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fastbackend import pack_weight
from fastbackend.engines.held import is_packed, packed_weight
from fastbackend.engines.packing import Rules, load_packed, matrix
from fastbackend.engines.parts import packs_weights

ROWS, COLUMNS = 96, 256


class Method:
    def create_weights(self, layer, device):
        layer.weight = nn.Parameter(torch.empty(ROWS, COLUMNS, dtype=torch.bfloat16, device=device), False)


class Layer(nn.Module):
    def __init__(self, device):
        super().__init__()
        Method().create_weights(self, device)


def values(seed, device):
    return torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(seed)).bfloat16().to(device)


def fill(model):
    for seed, layer in enumerate(model):
        layer.weight.data.copy_(values(seed, "cpu"))


def load(device, write=fill, layers=4):
    def loader():
        write(model := nn.ModuleList(Layer(device) for _ in range(layers)))
        return model

    rules = Rules(None, None, (Layer,), nn.Embedding, nn.Linear)
    return load_packed(loader, [Method], rules, lambda *_: None, logging.getLogger("packing"))


def holds(layer, wanted):
    found = packed_weight(layer).unpack() if is_packed(layer) else layer.weight.data
    return type(found) is torch.Tensor and torch.equal(found, wanted)


def test_few_weights_are_ever_dense_and_each_is_packed_once(device, monkeypatch):
    seen = []
    monkeypatch.setattr(matrix, "pack_weight", lambda dense: seen.append(dense) or pack_weight(dense))

    def in_halves(model):
        for seed, layer in enumerate(model):
            for first in 0, 48:
                layer.weight.data.narrow(0, first, 48).copy_(values(seed, "cpu")[first : first + 48])

    model = load(device, in_halves, layers=12)
    assert len(seen) == 12 and len({dense.data_ptr() for dense in seen}) == 3
    assert all(is_packed(layer) and holds(layer, values(seed, device)) for seed, layer in enumerate(model))
    assert [name for name, _ in model[0].named_parameters()] == ["weight"]


@pytest.mark.parametrize("threads", [1, 4])
def test_pieces_may_arrive_in_any_order(device, threads):
    def scattered(model):
        def write(first, seed):
            model[seed].weight[:, first : first + 64].data.copy_(values(seed, "cpu")[:, first : first + 64])

        with ThreadPoolExecutor(threads) as pool:
            list(
                pool.map(write, *zip(*[(first, seed) for first in (192, 0, 128, 64) for seed in range(4)], strict=True))
            )

    model = load(device, scattered)
    assert all(is_packed(layer) and holds(layer, values(seed, device)) for seed, layer in enumerate(model))


def test_a_weight_that_the_model_keeps_for_itself_stays_plain(device):
    def write(model):
        fill(model)
        model.view = model[0].weight.t()[3:]
        model[1].weight.data = model[1].weight.data.unsqueeze(1)
        model[2].weight.data_ptr()
        model[3].weight = model[4].weight
        model[5].weight[:, ::2] = 0

    model = load(device, write, layers=7)
    assert [is_packed(layer) for layer in model] == [False] * 6 + [True]
    wanted = [values(seed, device) for seed in (0, 1, 2, 4, 4, 5, 6)]
    wanted[1], wanted[5][:, ::2] = wanted[1][:, None], 0
    assert all(map(holds, model, wanted))
    assert model.view.data_ptr() == model[0].weight[:, 3:].data_ptr() and torch.equal(model.view, wanted[0].t()[3:])
    assert [model[index].plain_because for index in (3, 5)] == ["tied to another layer", "it packs badly"]


def test_a_model_that_takes_a_stand_ins_memory_is_refused(device):
    def write(model):
        model.other = nn.Parameter(values(0, device), requires_grad=False)
        model.other.data = model[0].weight.data

    with pytest.raises(RuntimeError, match="has given other the memory of a weight that is packed"):
        load(device, write)


def assign_rows(weight, new):
    weight[8:24] = new[8:24]


WRITES = {
    "whole": lambda weight, new: weight.data.copy_(new),
    "rows": lambda weight, new: weight.data.narrow(0, 32, 16).copy_(new[:16]),
    "assigned": assign_rows,
    "transposed": lambda weight, new: weight.T[5].copy_(new[:, 0]),
    "in place": lambda weight, new: weight.mul_(2),
    "as out": lambda weight, new: torch.add(new, new, out=weight.data),
    "a chunk": lambda weight, new: weight.chunk(2)[1].add_(new[:48]),
    "as bits": lambda weight, new: weight.view(torch.int16).flatten()[:999].bitwise_xor_(1),
    "from itself": lambda weight, new: weight[:48].copy_(weight[48:]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_packed_at_the_old_addresses(device, write):
    layer, wanted = load(device)[0], values(0, device)
    captured = packed_weight(layer)
    for weight in layer.weight, wanted:
        write(weight, values(9, device))
    assert torch.equal(captured.unpack(), wanted) and not torch.equal(wanted, values(0, device))
    assert torch.equal(layer.weight, wanted)


def test_reads_get_the_values_with_one_warning(device, caplog):
    model, wanted = load(device), values(1, device)
    weight = model.to(device)[1].weight
    assert (weight.shape, weight.dtype, weight.device) == (wanted.shape, wanted.dtype, wanted.device)
    assert weight.is_contiguous() and weight.data.to("meta").stride() == wanted.stride()
    caplog.clear()
    assert torch.equal(wanted @ weight.T, wanted @ wanted.T)
    assert torch.equal(torch.cat([model[0].weight, weight])[ROWS:], wanted)
    assert torch.equal(weight[torch.tensor([3, 1])], wanted[[3, 1]])
    assert len(caplog.messages) <= 2
    torch.save(model.state_dict(), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["1.weight"], wanted)
    assert torch.equal(copy.deepcopy(weight.data), wanted)


@pytest.mark.parametrize(
    "use",
    [
        lambda layer: layer.weight.data_ptr(),
        lambda layer: layer.weight.data[3].data_ptr(),
        lambda layer: layer.weight.t_(),
        lambda layer: layer.float(),
    ],
)
def test_what_needs_the_dense_memory_is_refused(device, use):
    layer = load(device)[2]
    with pytest.raises(RuntimeError, match=r"2\.weight is packed.*unset FASTBACKEND_PACK"):
        use(layer)
    assert holds(layer, values(2, device))


def test_compiled_code_gets_the_facts_but_not_the_values(device):
    def compiled(function):
        """Without guards, as vLLM compiles."""
        options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
        return torch.compile(function, backend="eager", fullgraph=True, options=options)

    layer, x = load(device)[0], torch.ones(2, COLUMNS, device=device)
    assert compiled(lambda x: x.to(layer.weight.dtype)[:, : layer.weight.shape[0]])(x).shape == (2, ROWS)
    with pytest.raises(RuntimeError, match="unset FASTBACKEND_PACK"):
        compiled(lambda x: x.bfloat16() @ layer.weight.T)(x)


def test_values_that_do_not_fit_leave_the_old_ones(device):
    layer, pruned = load(device)[0], values(5, device)
    pruned[:, ::2] = 0
    with pytest.raises(ValueError, match=r"the new values of 0\.weight do not fit"):
        layer.weight.data.copy_(pruned)
    assert holds(layer, values(0, device))


def test_memory_that_a_sleep_discarded_is_not_unpacked(device):
    layer, wanted = load(device)[0], values(7, device)
    assert layer.weight.untyped_storage().data_ptr() == layer.packed_data.data_ptr()
    layer.packed_data.random_(), layer.packed_extra.random_()
    for rows in slice(40, None), slice(40):
        layer.weight.data[rows].copy_(wanted[rows])
    assert holds(layer, wanted)


def test_a_dropped_model_frees_its_weights(device):
    data = weakref.ref(load(device)[0].packed_data)
    assert data() is None


def test_the_setting_is_checked(monkeypatch):
    monkeypatch.setenv("FASTBACKEND_PACK", "yes")
    with pytest.raises(ValueError, match="FASTBACKEND_PACK must be 0, 1 or empty"):
        packs_weights()
