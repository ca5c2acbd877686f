"""The two built-in translators. Each takes a plan's document, and its tensors by number."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from secagg.torch.plan import operations, values
from secagg.torch.plan.program import Document


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def listing(document: Document, tensors: dict[int, Tensor]) -> str:
    """Return a listing for people to read, with one line for each input and action."""

    def shown(tree: Any) -> str:
        return repr(values.decode(tree, lambda number: _Name(f"v{number}")))

    low, _, high = document["batch"]
    inputs = document["inputs"]
    lines = [f"takes {shown(document['arguments'])}"]
    if any("batch" in entry["shape"] for entry in inputs):
        lines[0] += f" with a batch of {low} {f'to {high}' if high else 'or more'}"
    for number, entry in enumerate(inputs):
        form = f"{entry['dtype']}[{', '.join(map(str, entry['shape']))}]"
        line = f"v{number}: {form}  # {entry['role']} {entry['name']}"
        if entry["role"] == "constant" and 0 < tensors[number].numel() <= 8:
            line += f" = {tensors[number].tolist()}"
        lines.append(line)
    for number, action in enumerate(document["actions"], len(inputs)):
        given = [shown(tree) for tree in action["args"]]
        given += [f"{key}={shown(tree)}" for key, tree in action["kwargs"].items()]
        name = action["op"].removesuffix(".default")
        lines.append(f"v{number} = {name}({', '.join(given)})")
    return "\n".join([*lines, f"returns {shown(document['result'])}"])


def fx_module(document: Document, tensors: dict[int, Tensor]) -> fx.GraphModule:
    """Return a module that takes the call's tensors in order, with the other inputs as buffers."""
    root, graph, inputs = nn.Module(), fx.Graph(), document["inputs"]
    # fx writes names into Python source, so they come from numbers and never from the document.
    nodes = {n: graph.placeholder(f"v{n}") for n, e in enumerate(inputs) if e["role"] == "argument"}
    for number, entry in enumerate(inputs):
        if number not in nodes:
            held = tensors.get(number)
            if held is None:
                held = torch.zeros(entry["shape"], dtype=values.DTYPES[entry["dtype"]])
            root.register_buffer(f"v{number}", held)
            nodes[number] = graph.get_attr(f"v{number}")
    for number, action in enumerate(document["actions"], len(inputs)):
        name, args = action["op"], tuple(values.decode(action["args"], nodes.__getitem__))
        options = {k: values.decode(v, nodes.__getitem__) for k, v in action["kwargs"].items()}
        options |= operations.placed(name, "cpu")
        nodes[number] = graph.call_function(operations.allowed()[name], args, options)
    graph.output(values.decode(document["result"], nodes.__getitem__))
    return fx.GraphModule(root, graph)
