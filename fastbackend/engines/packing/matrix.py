"""One weight's values: packed, or for a moment dense while the checkpoint is written into them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

import torch
from torch import Tensor

from fastbackend import PackedWeight, pack_weight
from fastbackend.engines.packing.stand_in import Use, restore, stand_in
from fastbackend.engines.parts import PACK

# Checkpoints are sorted by name, which puts the O projection between those of K and Q.
_OPEN_MATRICES = 2


class Bench:
    """Where a model's weights are dense while it loads: the few that were touched last."""

    def __init__(self) -> None:
        self.lock = RLock()  # Some models load on several threads.
        self._open: dict[Matrix, None] = {}
        # Given back to the allocator, they would be cut up for packed weights and could then never be released.
        self._spares: dict[torch.Size, Tensor] = {}

    def room(self, shape: torch.Size, device: torch.device) -> Tensor:
        spare = self._spares.pop(shape, None)
        return torch.empty(shape, dtype=torch.bfloat16, device=device) if spare is None else spare

    def spare(self, dense: Tensor) -> None:
        self._spares[dense.shape] = dense

    def touch(self, matrix: "Matrix") -> None:
        self.forget(matrix)
        self._open[matrix] = None

    def forget(self, matrix: "Matrix") -> None:
        self._open.pop(matrix, None)

    def make_room(self) -> None:
        for matrix in list(self._open)[:-_OPEN_MATRICES]:
            matrix.close()

    def clear(self) -> None:
        self._open.clear()
        self._spares.clear()
        _release_cached_memory()


class Matrix:
    """The `Keeper` of a parameter. Packing is lossless, so the checkpoint's pieces may come in any order."""

    def __init__(self, weight: Tensor, bench: Bench, logger: logging.Logger) -> None:
        self.name = "a weight"
        self.packed: PackedWeight | None = None
        self.blank = torch.full((1,), -1, dtype=torch.int64, device=weight.device)
        self._shape, self._lock, self._logger = weight.shape, bench.lock, logger
        self._bench: Bench | None = bench  # None once the model is loaded
        self._dense: Tensor | None = None
        self._checksum: list[int] = []
        self._was_read = False
        stand_in(weight, self)

    @contextmanager
    def lend(self, use: Use) -> Iterator[Tensor]:
        with self._lock:
            if self._bench:
                yield self._open(self._bench, use)
                self._bench.make_room()
            else:
                yield from self._lend_copy(use)

    def surrender(self, operation: str) -> None:
        if not self._bench:
            raise RuntimeError(f"{self.name} is packed, so {operation} cannot work on it: unset {PACK}")
        self.stay_plain()

    def storage(self) -> torch.UntypedStorage:
        return (self.blank if self.packed is None else self.packed.data).untyped_storage()

    def stay_plain(self) -> None:
        with self._lock:
            if self._bench:
                restore(self, self._open(self._bench, Use.UNKNOWN))
                self._bench.forget(self)
                self._bench = self._dense = None

    def close(self) -> None:
        """Pack what is on the bench. Values that pack badly stay dense."""
        if not self._bench or self.packed is not None:
            return
        dense = self._open(self._bench, Use.UNKNOWN)
        self._bench.forget(self)
        _release_cached_memory()
        packed = pack_weight(dense)
        if not packed.is_plain and packed.nbytes < dense.nbytes:
            self._bench.spare(dense)
            self.packed, self._dense = packed, None

    def seal(self, name: str) -> PackedWeight | None:
        """From now on the packed tensors keep their addresses, which graphs capture. None if it packs badly."""
        self.close()
        if self.packed is not None:
            self.name, self._bench, self._checksum = name, None, self._sums()
        return self.packed

    def _open(self, bench: Bench, use: Use) -> Tensor:
        if self._dense is None:
            if self.packed is None or use is Use.OVERWRITE:
                self._dense = bench.room(self._shape, self.blank.device).zero_()
            else:
                self._dense = self.packed.unpack()
            self.packed = None
        bench.touch(self)
        return self._dense

    def _lend_copy(self, use: Use) -> Iterator[Tensor]:
        assert self.packed is not None
        if self.blank.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"the model reads {self.name} directly, and it is packed: unset {PACK}")
        # After a sleep that discards the weights, the memory holds anything.
        if use is Use.OVERWRITE or self._sums() != self._checksum:
            dense = torch.zeros(self._shape, dtype=torch.bfloat16, device=self.blank.device)
        else:
            dense = self.packed.unpack()
        before = dense.clone() if use is Use.UNKNOWN else None
        yield dense
        if before is None or not torch.equal(before.view(torch.int16), dense.view(torch.int16)):
            self._repack(dense)
        elif not self._was_read:
            self._was_read = True
            self._logger.warning("%s is packed, and is unpacked for each direct read, which is slow.", self.name)

    def _repack(self, dense: Tensor) -> None:
        try:
            pack_weight(dense, out=self.packed)
        except ValueError as error:
            raise ValueError(
                f"the new values of {self.name} do not fit its packed form ({error}): "
                f"start the engine on these weights, or unset {PACK}"
            ) from None
        self._checksum = self._sums()

    def _sums(self) -> list[int]:
        assert self.packed is not None
        words = (tensor.view(-1).view(torch.int32) for tensor in (self.packed.data, self.packed.extra))
        return [int(part.sum(dtype=torch.int32)) for part in words]


def _release_cached_memory() -> None:
    """A packed weight that was cut from a larger cached block would keep all of it from the KV cache."""
    torch.cuda.empty_cache()
