"""A plan's bytes: a JSON document and a safetensors file. The manual describes the format."""

import json
import struct
from hashlib import sha256
from typing import Any

import safetensors.torch
from torch import Tensor

from secagg.errors import MessageError, UsageError
from secagg.torch.plan import operations, values
from secagg.torch.plan.program import BATCH, Document, Program, TooLargeError
from secagg.weights.layout import Kind

VERSION = 1
MAX_DOCUMENT = 2**24  # bytes; parsed JSON takes many times its size
MAX_ACTIONS = 100_000
_MAGIC = b"SAPN"
_HEAD = struct.Struct("<4sQ")
_FIELDS = {
    "version": int,
    "batch": list,
    "inputs": list,
    "state": list,
    "arguments": list,
    "actions": list,
    "result": object,
    "checksum": str,
}


def _malformed(reason: str) -> MessageError:
    return MessageError("malformed", f"the plan is malformed: {reason}; get it again")


def too_large(what: str, limit: float, remedy: str) -> MessageError:
    return MessageError("too-large", f"the plan is over the limit of {limit:,} {what}; {remedy}")


def _text(document: Document) -> bytes:
    """Return the document's canonical JSON: sorted keys, and a line for each input and action."""

    def line(value: Any) -> str:
        return json.dumps(value, sort_keys=True, allow_nan=False)

    def field(name: str, value: Any) -> str:
        if name in ("inputs", "state", "actions") and value:
            return f'"{name}": [\n ' + ",\n ".join(map(line, value)) + "\n]"
        return f'"{name}": {line(value)}'

    fields = (field(name, document[name]) for name in _FIELDS if name in document)
    return ("{\n" + ",\n".join(fields) + "\n}\n").encode()


def _checksum(document: Document, blob: bytes) -> str:
    rest = {name: value for name, value in document.items() if name != "checksum"}
    return sha256(join(_text(rest), blob)).hexdigest()


def join(text: bytes, blob: bytes) -> bytes:
    return _HEAD.pack(_MAGIC, len(text)) + text + blob


def split(data: bytes) -> tuple[bytes, bytes]:
    if not data.startswith(_MAGIC) or len(data) < _HEAD.size:
        raise _malformed(f"it does not start with {_MAGIC.decode()} and a length")
    end = _HEAD.size + _HEAD.unpack_from(data)[1]
    if end > len(data):
        raise MessageError("truncated", "the plan is truncated; get it again")
    return data[_HEAD.size : end], data[end:]


def write(document: Document, tensors: dict[int, Tensor]) -> bytes:
    blob = safetensors.torch.save({f"v{number}": tensor for number, tensor in tensors.items()})
    document = document | {"version": VERSION}
    return join(_text(document | {"checksum": _checksum(document, blob)}), blob)


def read(data: bytes, max_memory: float) -> Program:
    text, blob = split(data)
    if len(text) > MAX_DOCUMENT:
        raise too_large("bytes of JSON", MAX_DOCUMENT, "trace a smaller step")
    try:
        document = json.loads(text.decode("ascii"))
        _check(document)
        canonical = _text(document)
    except (ValueError, RecursionError) as error:
        raise _malformed(str(error)[:200]) from None
    try:
        program = Program(document, _tensors(document, blob), max_memory)
        program.rehearse(document["batch"][1])
    except TooLargeError as error:
        raise MessageError("too-large", str(error)) from None
    except UsageError as error:
        raise _malformed(str(error)) from None
    # The checksum comes last, so that a plan with a more specific fault is refused for that.
    if canonical != text or document["checksum"] != _checksum(document, blob):
        raise MessageError("checksum", "the plan was damaged or edited after saving; get it again")
    return program


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def _record(entry: Any, what: str, fields: dict[str, Any]) -> None:
    _require(
        isinstance(entry, dict)
        and entry.keys() == fields.keys()
        and all(kind in (object, type(entry[name])) for name, kind in fields.items()),
        f"{what} must have exactly the fields {', '.join(fields)}, each of its own type",
    )


def _is_size(size: object, low: int = 0) -> bool:
    return type(size) is int and low <= size < 2**40


def _check(document: Any) -> None:
    _require(isinstance(document, dict) and "version" in document, "it has no version")
    if document["version"] != VERSION:
        raise MessageError(
            "version",
            f"the plan has format version {document['version']!r:.20}, and this secagg reads "
            f"{VERSION}; use the release that saved it",
        )
    _record(document, "the document", _FIELDS)
    _require(len(document["batch"]) == 3, "batch must have three entries")
    low, example, high = document["batch"]
    _require(
        all(_is_size(size, 1) for size in (low, example, example if high is None else high))
        and low <= example <= (high or example),
        "the batch sizes are out of order",
    )
    inputs, actions = document["inputs"], document["actions"]
    if len(inputs) + len(actions) > MAX_ACTIONS:
        raise too_large("inputs and actions", MAX_ACTIONS, "trace a smaller step")
    for entry in inputs:
        _check_input(entry)
    arguments = [number for number, entry in enumerate(inputs) if entry["role"] == "argument"]
    _require(
        list(values.references(document["arguments"])) == arguments,
        "the arguments do not match the inputs",
    )
    _check_state(document["state"], [e["name"] for e in inputs if e["role"] == "state"])
    for place, action in enumerate(actions, len(inputs)):
        _check_action(action, place)
    _require(
        max(values.references(document["result"]), default=-1) < len(inputs) + len(actions),
        "the result refers to no value",
    )


def _check_input(entry: Any) -> None:
    _record(entry, "an input", {"role": str, "name": str, "dtype": str, "shape": list})
    _require(entry["role"] in ("argument", "state", "moment", "constant"), "a role is unknown")
    _require(entry["name"].isprintable(), "a name is not printable")
    _require(entry["dtype"] in values.DTYPES, "a dtype is unknown")
    shape = entry["shape"]
    sizes = shape[1:] if entry["role"] == "argument" and shape[:1] == [BATCH] else shape
    _require(len(shape) <= 32 and all(map(_is_size, sizes)), "a shape is not a list of sizes")


def _check_state(entries: list[Any], held: list[str]) -> None:
    for entry in entries:
        _record(entry, "a state's entry", {"name": str, "kind": str, "owner": str})
        _require(
            entry["name"].isprintable() and entry["kind"] in list(Kind), "a kind or name is bad"
        )
    owners = [entry["name"] for entry in entries if entry["name"] == entry["owner"]]
    _require(
        len({entry["name"] for entry in entries}) == len(entries)
        and sorted(owners) == sorted(held)
        and {entry["owner"] for entry in entries} == set(held),
        "the state does not match the inputs",
    )


def _check_action(action: Any, place: int) -> None:
    _record(action, "an action", {"op": str, "args": list, "kwargs": dict})
    if action["op"] not in operations.allowed():
        raise MessageError(
            "operation",
            f"the plan uses {action['op']!r:.100}, which is not among the allowed operations; "
            "write the step without it",
        )
    known = set(operations.parameters(action["op"])) - operations.PLACEMENT
    _require(action["kwargs"].keys() <= known, f"action v{place} has an unknown option")
    used = values.references([action["args"], *action["kwargs"].values()], -1)
    _require(max(used, default=-1) < place, f"action v{place} refers to a later value")


def _tensors(document: Document, blob: bytes) -> dict[int, Tensor]:
    """Load the tensors. safetensors checks each one's stated size against the bytes present."""
    try:
        found = safetensors.torch.load(blob)
    except Exception as error:  # safetensors' own error, or any of torch's for an odd dtype
        raise _malformed(f"its tensors do not open ({str(error)[:200]!r})") from None
    tensors = {}
    for number, entry in enumerate(document["inputs"]):
        if entry["role"] in ("state", "constant"):
            tensor = found.pop(f"v{number}", None)
            form = None if tensor is None else (values.short(tensor.dtype), list(tensor.shape))
            if tensor is None or form != (entry["dtype"], entry["shape"]):
                raise _malformed(f"tensor {entry['name']!r} is missing, or not as described")
            tensors[number] = tensor
    if found:
        raise _malformed("it holds a tensor that it does not describe")
    return tensors
