"""`Plan`: build, run, save and load a traced function."""

import copy
import math
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from torch.optim import Optimizer

from secagg._util.binary import Bytes
from secagg._util.checks import flag, whole
from secagg._util.files import PathLike
from secagg.errors import MessageError, StorageError, UsageError
from secagg.torch.plan import formats, translators
from secagg.torch.plan.program import Document, Program
from secagg.torch.plan.run import Run
from secagg.torch.plan.step import OptimizerFactory, Step
from secagg.weights.weights import Weights

Translator = Callable[[Document, dict[int, Tensor]], Any]
_TRANSLATORS: dict[str, Translator] = {"listing": translators.listing, "fx": translators.fx_module}
_FILES = "plan.json", "tensors.safetensors"
_MAX_BYTES, _MAX_MEMORY = 2**30, 2**33


class Plan:
    """A function traced into a list of tensor operations, which can be saved and run elsewhere.

    Without `state`, the function is called as `fn(*args)`, and with it as `fn(state, *args)`. The
    function gets the state as a module if it was given as one, and otherwise as a dict of tensors.
    `optimizer` is a function from a list of parameters to a torch optimiser. With it, `fn` returns
    the loss, and the plan adds the backward pass and the optimiser's step.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        state: Any = None,
        *,
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        if not callable(fn):
            raise UsageError("a Plan traces a function; to open a saved one, use Plan.load")
        if optimizer is not None and (isinstance(optimizer, Optimizer) or not callable(optimizer)):
            raise UsageError("optimizer= makes a new optimizer; pass lambda parameters: ...")
        self._source: tuple[Any, Any, Any] | None = fn, state, optimizer
        self._program: Program | None = None
        self._data = b""
        self._translations: dict[str, Any] | None = None

    def build(self, *args: Any, trace_autograd: bool = False, fixed_shapes: bool = False) -> Self:
        """Trace the function on example arguments, replacing any earlier trace, and return self.

        The batch axis is the first tensor's first axis, and any other first axis of that size. Its
        size may vary between calls, unless `fixed_shapes`. The examples' values are not kept.
        """
        from secagg.torch.plan.tracing import trace  # slow to import, and sites never need it

        if self._source is None:
            raise UsageError("a loaded plan has no function to trace; make a new Plan")
        step = Step(*self._source, flag("trace_autograd", trace_autograd))
        data = formats.write(*trace(step, args, flag("fixed_shapes", fixed_shapes)))
        try:
            self._program = formats.read(data, math.inf)  # so this runs what sites will run
        except MessageError as error:
            raise UsageError(f"the function's trace would not load: {error}") from error
        self._data, self._translations = data, self._translate()
        return self

    def _built(self) -> Program:
        if self._program is None:
            raise UsageError("the plan is not built; call build() with example arguments")
        return self._program

    def start(self, state: Any = None) -> Run:
        """Return a `Run` that starts from a copy of `state`, or by default of the plan's own.

        Call the run with each batch, and then read its `state`.
        """
        return Run(self._built(), state)

    def __call__(self, *args: Any, state: Any = None) -> Any:
        """Run one step and return its result. With state, return (result, new `Weights`)."""
        program = self._built()
        if program.numbers("moment"):
            raise UsageError(
                "this plan's optimizer keeps moments, which single calls would lose; use "
                "run = plan.start(state), and call run"
            )
        run = self.start(state)
        result = run(*args)
        return result if program.layout is None else (result, run.state)

    @property
    def state(self) -> Weights:
        """A copy of the state as it was when the plan was built."""
        return self.start().state

    @property
    def digest(self) -> bytes:
        """The SHA-256 of `to_bytes()`, for the `plan=` of an `Aggregator` and a `Client`."""
        return sha256(self.to_bytes()).digest()

    @staticmethod
    def register_translator(name: str, translator: Translator) -> None:
        """Make later builds call `translator(document, tensors)`. It replaces any of that name."""
        if not isinstance(name, str) or not callable(translator):
            raise UsageError("pass a name, and a function of a plan's document and tensors")
        _TRANSLATORS[name] = translator

    @property
    def translations(self) -> dict[str, Any]:
        """Each translator's result, by name. A loaded plan is translated on first use."""
        if self._translations is None:
            self._translations = self._translate()
        return self._translations

    def _translate(self) -> dict[str, Any]:
        program, results = self._built(), {}
        for name, translator in list(_TRANSLATORS.items()):
            tensors = {number: tensor.clone() for number, tensor in program.tensors.items()}
            try:
                results[name] = translator(copy.deepcopy(program.document), tensors)
            except Exception as error:
                warnings.warn(
                    f"translator {name!r} failed with {error!r}; the plan works without it",
                    stacklevel=3,
                )
        return results

    def to_bytes(self) -> bytes:
        """Return the built plan as one byte string."""
        self._built()
        return self._data

    @classmethod
    def from_bytes(
        cls,
        data: Bytes,
        *,
        digest: bytes | None = None,
        max_bytes: int = _MAX_BYTES,
        max_memory: int = _MAX_MEMORY,
    ) -> Self:
        """Check a plan and return it. With `digest`, refuse any other plan before parsing it.

        `max_bytes` limits the plan's size, and `max_memory` the bytes that one step allocates.
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError("pass the bytes of to_bytes(); for a folder, use Plan.load")
        if digest is not None and (not isinstance(digest, bytes) or len(digest) != 32):
            raise UsageError("digest must be the 32 bytes of Plan.digest")
        _require_size(memoryview(data).nbytes, max_bytes)
        data = bytes(data)
        if digest not in (None, sha256(data).digest()):
            raise MessageError("wrong-plan", "the plan has another digest; get the pinned one")
        plan = cls.__new__(cls)
        plan._program = formats.read(data, whole("max_memory", max_memory, 1))
        plan._source, plan._data, plan._translations = None, data, None
        return plan

    def save(self, folder: PathLike) -> None:
        """Write plan.json and tensors.safetensors in `folder`, replacing an earlier plan's."""
        parts = dict(zip(_FILES, formats.split(self.to_bytes()), strict=True))
        drafts = {name: Path(folder, f".{name}.{os.urandom(4).hex()}") for name in parts}
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            for name, part in parts.items():  # both first, so a full disk keeps the old plan
                drafts[name].write_bytes(part)
            for name, draft in drafts.items():
                draft.replace(Path(folder, name))
        except OSError as error:
            for draft in drafts.values():
                with suppress(OSError):
                    draft.unlink()
            raise StorageError(
                f"cannot save the plan in {folder}: {error.strerror}; choose another folder"
            ) from error

    @classmethod
    def load(
        cls,
        folder: PathLike,
        *,
        digest: bytes | None = None,
        max_bytes: int = _MAX_BYTES,
        max_memory: int = _MAX_MEMORY,
    ) -> Self:
        """Return the plan that `save` wrote. The options are those of `from_bytes`."""
        paths, parts = [Path(folder, name) for name in _FILES], []
        try:
            sizes = [path.stat().st_size for path in paths]
            _require_size(sum(sizes), max_bytes)
            for path, size in zip(paths, sizes, strict=True):
                with path.open("rb") as file:
                    parts.append(file.read(size))
        except OSError as error:
            raise StorageError(
                f"cannot read {error.filename or folder}: {error.strerror}; pass the folder that "
                "save() wrote"
            ) from error
        data = formats.join(*parts)
        return cls.from_bytes(data, digest=digest, max_bytes=max_bytes, max_memory=max_memory)

    def __repr__(self) -> str:
        if self._program is None:
            return "<Plan, not built>"
        return f"<Plan {self.digest.hex()[:8]} of {len(self._program.document['actions'])} actions>"


def _require_size(size: int, max_bytes: int) -> None:
    if size > whole("max_bytes", max_bytes, 1):
        raise formats.too_large("bytes", max_bytes, "raise max_bytes= if you expect that")
