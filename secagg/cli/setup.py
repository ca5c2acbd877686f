"""Commands that make identities and federation files."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from secagg._util import files, keywrap
from secagg.cli.common import AsJson, load_identity, print_json
from secagg.errors import StorageError
from secagg.federation import modelfile
from secagg.federation.file import Federation
from secagg.roles import Settings
from secagg.weights import Weights
from secagg.wire.identity import Identity

_TEMPLATE = """\
# Every party holds a copy of this file. It has no secrets. Paths are relative to it.
version = 1
model = {model}  # the first model, which only the aggregator reads
rounds = {rounds}  # how many results to make; leave this out to go on without end

[round]
rule = {rule}  # or "geometric-median", "multi-krum(f=1)", ...
min_clients = {settings.min_clients}  # the fewest updates that a result may rest on
deadline = 3600  # seconds until a round closes without those who are late
bound = {settings.bound}  # for the mean: the most that one parameter may change in a round
max_norm = {settings.max_norm}  # for a robust rule: the most that the norm of the change may be
engine = "{settings.engine}"  # or "seal": the same encryption by Microsoft SEAL, far slower

[aggregator]
url = "https://127.0.0.1:{ports[0]}"
identity = "{servers[0]}"

[key_holder]
url = "https://127.0.0.1:{ports[1]}"
identity = "{servers[1]}"
"""


def identity(
    path: Annotated[Path, typer.Argument(help="The key file. An existing one is only read.")],
    as_json: AsJson = False,
) -> None:
    """Make this party's identity, and print the public part for the federation file.

    The key file is readable by its owner alone, and under SECAGG_PASSPHRASE if that is set.
    """
    if created := not path.exists():
        Identity.generate().save(path, keywrap.environment_passphrase())
    public = load_identity(path).public.hex()
    if as_json:
        return print_json({"identity": public, "path": str(path), "created": created})
    print(public)


def init(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    sites: Annotated[int, typer.Option(min=2, max=4096, help="How many sites.")] = 3,
    model: Annotated[
        Path | None, typer.Option(help="The first model. [default: a small random one]")
    ] = None,
    rule: Annotated[str, typer.Option(help="As for `secagg aggregate`.")] = "mean",
    rounds: Annotated[int, typer.Option(help="How many results to make.")] = 3,
    port: Annotated[
        int, typer.Option(min=1, max=65534, help="The aggregator's; the key holder has the next.")
    ] = 8470,
    as_json: AsJson = False,
) -> None:
    """Make a whole trial federation on this machine: identities, a first model and the TOML file.

    Each service derives its TLS certificate from its identity. In a real federation, every party
    makes its own identity with `secagg identity`.
    """
    if folder.exists() and (not folder.is_dir() or os.listdir(folder)):
        raise StorageError(f"{folder} is not an empty folder; choose a new one")
    names = ["aggregator", "key-holder", *(f"site-{number}" for number in range(1, sites + 1))]
    parties = {name: Identity.generate() for name in names}
    publics = [party.public.hex() for party in parties.values()]
    first = "model.pt" if model and modelfile.format_of(model) == "torch" else "model.safetensors"
    quoted = {"model": json.dumps(first), "rule": json.dumps(rule)}
    where = {"ports": (port, port + 1), "servers": publics}
    text = _TEMPLATE.format(**quoted, **where, rounds=rounds, settings=Settings())
    for name, public in zip(names[2:], publics[2:], strict=True):
        text += f'\n[[sites]]\nname = "{name}"\nidentity = "{public}"\n'
    random = np.random.default_rng().standard_normal((10, 784), np.float32) / 28
    weights = modelfile.read(model) if model else Weights({"weight": random})
    Federation.parse(text.encode(), folder).job(weights)  # so that nothing is made that cannot run
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot create {folder}: {error.strerror}") from error
    for name, party in parties.items():
        party.save(folder / f"{name}.key", keywrap.environment_passphrase())
    modelfile.write(folder / first, weights)
    files.create(folder / "federation.toml", text.encode(), private=False)
    if as_json:
        keys = {name: str(folder / f"{name}.key") for name in names}
        return print_json({"federation": str(folder / "federation.toml"), "identities": keys})
    print(f"Made a federation of {sites} sites. To try it:\n\n  cd {shlex.quote(str(folder))}")
    for role in reversed(names[:2]):
        print(f"  secagg serve {role} federation.toml -i {role}.key &")
    for name in names[2:5]:
        print(f"  secagg submit federation.toml {first} -i {name}.key --degree 100")
    if sites > 3:
        print("  ...")
    print("  secagg status federation.toml -i site-1.key")
