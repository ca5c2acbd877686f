"""A user's program, which the tests run on an earlier release. Its first argument names a part."""

import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import secagg
from secagg import errors, rules

PUBLIC = ["secagg", "secagg.rules", "secagg.segments", "secagg.describe", "secagg.errors"]
PUBLIC += ["secagg.torch", "secagg.flower"]


def site(name, step):
    model = {}
    with secagg.connect("federation.toml", identity=f"{name}.key") as connection:
        for current in connection.rounds(model):
            model["w"] += float(step)
            assert current.submit(model, degree=100)
        outcomes = [[s["outcome"] for s in record["sites"]] for record in connection.records()]
    print(json.dumps({"w": model["w"].tolist(), "outcomes": outcomes}))


def pickles():
    weights, cipher = secagg.Weights({"w": [1.5, -2.0], "n": [7]}), secagg.Cipher.generate()
    cipher.save("cipher.key")
    updates = [[1.0], [1.1], [1.2], [1.3], [50.0], [np.nan]]
    server, *others = (secagg.Identity.generate() for _ in range(4))
    holder, *roster = (identity.public for identity in others)
    things = {
        "weights": weights,
        "encrypted": weights.encrypted(cipher),
        "cipher": cipher.public(),
        "plain result": secagg.aggregate([[1.0], [3.0]]),
        "robust result": secagg.aggregate(updates, rule=rules.MultiKrum(1), plaintext=True),
        "payload": weights.for_remote().with_degree(5),
        "layout": weights.layout,
        "rule": rules.NormClip(2.0, then=rules.TrimmedMean(1)),
        "phase": secagg.Aggregator(server, weights, key_holder=holder, roster=roster).phase,
        "error": errors.MessageError("version", "upgrade"),
    }
    Path("things.pickle").write_bytes(pickle.dumps(things))


def surface():
    """Each public name, with its parameters: name, kind and default."""

    def parameters(thing):
        try:
            found = inspect.signature(thing).parameters.values()
        except (TypeError, ValueError):
            return []
        return [[p.name, p.kind.name, repr(p.default)] for p in found]

    names = {}
    for module in map(importlib.import_module, PUBLIC):
        for name in getattr(
            module, "__all__", [n for n in dir(module) if n.endswith(("Error", "Warning"))]
        ):
            thing = getattr(module, name)
            names[f"{module.__name__}.{name}"] = parameters(thing)
            for member in dir(thing) if inspect.isclass(thing) else ():
                if not member.startswith("_"):
                    names[f"{module.__name__}.{name}.{member}"] = parameters(
                        getattr(thing, member, None)
                    )
    return names


if __name__ == "__main__":
    assert Path(secagg.__file__).parents[1].name == "released"
    part, *arguments = sys.argv[1:]
    if (value := globals()[part](*arguments)) is not None:
        print(json.dumps(value))
