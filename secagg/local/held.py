"""Updates from an iterator, kept so that a round can compare them and read them again."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from secagg._util.binary import raw
from secagg._util.files import PathLike, temporary_folder
from secagg.roles.aggregator.spool import DiskSpool, loaded
from secagg.weights.flat import Flat, byte_size
from secagg.weights.layout import Layout
from secagg.weights.weights import Weights, flat_of, weights_over
from secagg.wire.sealing import apply_seal

_IN_MEMORY = 2**27  # bytes. Further updates go to disk, under a key that only this object has


class HeldUpdates(Sequence[Any]):
    def __init__(self, folder: PathLike | None) -> None:
        self._folder, self._key, self._size = folder, os.urandom(32), 0
        self._entries: list[Weights | Layout | None] = []  # a layout stands for one on disk
        self._spool: DiskSpool | None = None

    def add(self, update: Any) -> None:
        """Keep a copy, since the iterator may change the update to make the next."""
        index = len(self._entries)
        flat = flat_of(update, f"update {index}")
        self._size += flat.buffer.size
        if self._size <= _IN_MEMORY:
            self._entries.append(weights_over(flat.copy() if isinstance(update, Weights) else flat))
            return
        self._spool = self._spool or DiskSpool(self._folder or temporary_folder())
        whole = np.pad(flat.buffer, (0, odd)) if (odd := -flat.buffer.size % 8) else flat.buffer
        self._spool.put((index, 0), 0, apply_seal(self._key, index, raw(whole)))
        self._entries.append(flat.layout)

    def skip(self) -> None:
        self._entries.append(None)

    def layout(self, index: int) -> Layout:
        entry = self._entries[index]
        assert entry is not None
        return entry if isinstance(entry, Layout) else entry.layout

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(layout := self._entries[index], Layout):
            return layout
        assert self._spool is not None
        size = byte_size(layout)
        sealed = next(loaded([self._spool.get((index, 0), 0, -(-size // 8))]))
        buffer = apply_seal(self._key, index, raw(sealed)).view(np.uint8)[:size]
        return weights_over(Flat(layout, buffer=buffer))

    def clear(self) -> None:
        self._entries.clear()
        if self._spool is not None:
            self._spool.clear()
