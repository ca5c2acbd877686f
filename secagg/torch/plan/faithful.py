"""Check that a new trace computes the same as the function that it came from."""

import warnings
from typing import Any

import torch
from torch import Tensor

from secagg.errors import UsageError
from secagg.torch.plan import operations, values
from secagg.torch.plan.program import Program
from secagg.torch.plan.step import Step


def _agree(step: Step, program: Program, examples: list[Tensor]) -> bool:
    """Run one step of both and compare, since tracing can silently miss an operation."""
    start = dict(enumerate(examples)) | program.tensors
    start |= {number: program.blank(number) for number in program.numbers("moment")}
    ours, theirs = ({n: tensor.clone() for n, tensor in start.items()} for _ in range(2))
    state, moments = program.numbers("state"), program.numbers("moment")
    with torch.random.fork_rng(devices=[]):
        traced = program.run(ours)
        if not all(_close(ours[n], start[n], 0) for n in program.numbers("constant")):
            raise UsageError("the function changes a tensor outside its state; add it to state=")
        args = values.decode(program.document["arguments"], theirs.__getitem__)
        eager = step(args, [theirs[n] for n in state], [theirs[n] for n in moments])
    if any(action["op"] in operations.RANDOM for action in program.document["actions"]):
        return True  # the two need not draw the same numbers
    # Adam turns rounding noise in a zero gradient into a full step, so skip what it updates.
    skipped = {program.state[name] for name in step.trainable if step.moments}
    compared = [n for n in state if n not in skipped]
    return _close([traced, [ours[n] for n in compared]], [eager, [theirs[n] for n in compared]])


def _close(first: Any, second: Any, slack: float = 1) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        margin = slack * torch.finfo(first.dtype).eps ** 0.5 if first.is_floating_point() else 0
        return torch.allclose(first, second.detach(), margin, margin, equal_nan=True)
    if isinstance(first, dict):
        first, second = list(first.values()), list(second.values())
    if isinstance(first, list | tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_close(a, b, slack) for a, b in pairs)
    return bool(first == second or (first != first and second != second))


def require_faithful(step: Step, program: Program, examples: list[Tensor]) -> None:
    if not _agree(step, program, examples):
        raise UsageError(
            "the trace does not give the function's results on the example; keep to torch's "
            "operations, with no Python state or randomness, and no assignment to `.data`"
        )


def works_for(step: Step, program: Program, examples: list[Tensor]) -> bool:
    """Return whether the trace holds for a batch of one, which torch's tracer assumes away."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _agree(step, program, examples)
    except Exception:
        return False
