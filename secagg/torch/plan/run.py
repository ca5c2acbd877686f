"""`Run`: a series of a plan's steps on one copy of its state."""

from typing import Any

from torch import Tensor

from secagg.errors import UsageError
from secagg.torch.plan import values
from secagg.torch.plan.program import Program
from secagg.weights import dtypes
from secagg.weights.flat import Flat
from secagg.weights.weights import Weights, flat_of, weights_over


class Run:
    """A plan in progress. Call it with each batch. It keeps the optimiser's moments, from zero."""

    def __init__(self, program: Program, state: Any) -> None:
        self._program = program
        self._held = {n: program.tensors[n] for n in program.numbers("state")}
        self._held |= {n: program.blank(n) for n in program.numbers("moment")}
        if state is not None:
            if program.layout is None:
                raise UsageError("this plan has no state; leave out state=")
            flat = flat_of(state, "the state")
            flat.conform(program.layout, "the state", "dtype")
            for name, number in program.state.items():
                self._held[number] = values.as_tensor(name, flat.shaped(name))

    def __call__(self, *args: Any) -> Any:
        """Take one step and return its result. A step that fails changes nothing."""
        program = self._program
        arguments, batch = program.bind(args)
        program.rehearse(batch)
        inputs = {n: tensor.clone() for n, tensor in (program.tensors | self._held).items()}
        result = program.run(inputs | arguments)
        for number, before in self._held.items():
            if inputs[number].shape != before.shape:
                name = program.inputs[number]["name"]
                raise UsageError(f"the plan reshapes {name!r} of its state; get a valid plan")
        self._held = {number: inputs[number] for number in self._held}
        return _copied(result)

    @property
    def state(self) -> Weights:
        """A copy of the current weights."""
        if self._program.layout is None:
            raise UsageError("this plan has no state; pass state= to Plan")
        flat = Flat(self._program.layout)
        for name, number in self._program.state.items():
            flat.shaped(name)[...] = dtypes.as_array(name, self._held[number])
        return weights_over(flat)


def _copied(result: Any) -> Any:
    """Return a deep copy, since a result may be a view through which the state could change."""
    if isinstance(result, dict):
        return {key: _copied(item) for key, item in result.items()}
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_copied, result))
    return result.clone() if isinstance(result, Tensor) else result
