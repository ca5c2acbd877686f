"""Small Hugging Face folders, made without the libraries that write them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def folder(name, files=(), value=1.0):
    """`files` maps each path to its bytes, its JSON, or for safetensors its metadata."""
    for place, content in ({"model.safetensors": {}} | dict(files)).items():
        if content is None:
            continue
        (path := Path(name, place)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif path.suffix == ".safetensors":
            save_file({"w": np.full(2, value * len(place), "f4")}, path, content or None)
        else:
            path.write_text(json.dumps(content))
    return Path(name)


def labelled(*labels, **config):
    return {"config.json": {"id2label": dict(enumerate(labels)), **config}}


def files_in(path):
    return {each.relative_to(path).as_posix() for each in Path(path).rglob("*") if each.is_file()}
