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
from secagg.errors import StorageError, UsageError
from secagg.federation.file import Federation
from secagg.modelfiles import modelfile
from secagg.roles import MOST_HOLDERS, Committee, Configuration
from secagg.weights import Weights
from secagg.wire.identity import Identity

_TEMPLATE = """\
# Every party holds a copy of this file. It has no secrets. Paths are relative to it.
version = {version}
model = {model}  # the first model, which only the aggregator reads
rounds = {rounds}  # how many results to make; leave this out to go on without end
{committee}
[round]
rule = {rule}  # or "geometric-median", "multi-krum(f=1)", ...
min_clients = {min_clients}  # the fewest updates that a result may rest on
{colluding}deadline = 3600  # seconds until a round closes without those who are late
bound = {configuration.bound}  # for the mean: the most that one parameter may change in a round
max_norm = {configuration.max_norm}  # for a robust rule: the limit on the norm of the change
engine = "{configuration.engine}"  # or "seal": the same encryption by Microsoft SEAL, far slower
{only_in_2}
[aggregator]
url = "https://127.0.0.1:{port}"
identity = "{aggregator}"
"""
_MEMBER = '\n[[{}]]\nname = "{}"\nidentity = "{}"\n'
_SITES = 'key_holders = "sites"  # every site holds a share of every key\n'
_ONLY_IN_2 = """\
# server_optimiser = "momentum(beta=0.5)"  # or "adam(lr=0.01)", "yogi"

# [privacy]  # for differential privacy; secagg check then says what it costs
# clip_norm = 1.0
# noise_multiplier = 4.5
# budget = 8  # the most epsilon that a site will spend
"""
_COLLUDING = "colluding = {}  # the most key holders that may collude with the aggregator\n"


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


def _holders(choice: str, sites: list[str]) -> list[str]:
    word = choice.strip().lower()
    if word == "sites" and len(sites) <= MOST_HOLDERS:
        return sites
    if word not in map(str, range(1, MOST_HOLDERS + 1)):
        raise UsageError(
            f"--key-holders takes a number from 1 to {MOST_HOLDERS}, or `sites` if there are no "
            f"more than that, and not {choice!r}"
        )
    return [f"key-holder-{number}" for number in range(1, int(word) + 1)]


def init(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    sites: Annotated[int, typer.Option(min=2, max=4096, help="How many sites.")] = 3,
    model: Annotated[
        Path | None, typer.Option(help="The first model.", show_default="a small random one")
    ] = None,
    rule: Annotated[str, typer.Option(help="As for `secagg aggregate`.")] = "mean",
    rounds: Annotated[int, typer.Option(help="How many results to make.")] = 3,
    port: Annotated[
        int,
        typer.Option(min=1, max=65534, help="The aggregator's port."),
    ] = 8470,
    as_json: AsJson = False,
    key_holders: Annotated[
        str,
        typer.Option(
            metavar="sites|NUMBER",
            help="The sites, or this many separate parties.",
        ),
    ] = "sites",
    colluding: Annotated[
        int | None, typer.Option(help="How many of them may collude with the aggregator.")
    ] = None,
) -> None:
    """Make a whole trial federation on this machine: identities, a first model and the TOML file.

    Each service derives its TLS certificate from its identity. In a real federation, every party
    makes its own identity with `secagg identity`.
    """
    if folder.exists() and (not folder.is_dir() or os.listdir(folder)):
        raise StorageError(f"{folder} is not an empty folder; choose a new one")
    members = [f"site-{number}" for number in range(1, sites + 1)]
    holders = _holders(key_holders, members)
    names = list(dict.fromkeys(["aggregator", *holders, *members]))
    parties = {name: Identity.generate() for name in names}
    publics = {name: party.public for name, party in parties.items()}
    committee = Committee.of([publics[name] for name in holders], colluding)
    kind = modelfile.format_of(model) if model else "safetensors"
    first = {"torch": "model.pt", "folder": "model"}.get(kind, "model.safetensors")
    text = _TEMPLATE.format(
        version=2,
        model=json.dumps(first),
        rounds=rounds,
        committee=_SITES if holders == members else "",
        rule=json.dumps(rule),
        min_clients=committee.min_clients(None, [publics[m] for m in members]),
        colluding=_COLLUDING.format(committee.colluding),
        only_in_2=_ONLY_IN_2,
        configuration=Configuration(),
        port=port,
        aggregator=publics["aggregator"].hex(),
    )
    if holders != members:
        text += "".join(_MEMBER.format("key_holders", h, publics[h].hex()) for h in holders)
    text += "".join(_MEMBER.format("sites", name, publics[name].hex()) for name in members)
    random = np.random.default_rng().standard_normal((10, 784), np.float32) / 28
    weights = modelfile.read(model) if model else Weights({"weight": random})
    federation = Federation.parse(text.encode(), folder)
    federation.scheme(federation.start(weights))  # so that nothing is made that cannot run
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot create {folder}: {error.strerror}") from error
    for name, party in parties.items():
        party.save(folder / f"{name}.key", keywrap.environment_passphrase())
    modelfile.write(folder / first, weights, model)
    files.create(folder / "federation.toml", text.encode(), private=False)
    if as_json:
        keys = {name: str(folder / f"{name}.key") for name in names}
        return print_json({"federation": str(folder / "federation.toml"), "identities": keys})
    print(f"Made a federation of {sites} sites. To try it:\n\n  cd {shlex.quote(str(folder))}")
    for name in holders:
        print(f"  secagg serve key-holder federation.toml -i {name}.key &")
    print("  secagg serve aggregator federation.toml -i aggregator.key &")
    for name in members[:3]:
        print(f"  secagg submit federation.toml {first} -i {name}.key --degree 100")
    if sites > 3:
        print("  ...")
    print("  secagg fetch federation.toml -i site-1.key --after 1 -o result.safetensors")
    print("  secagg status federation.toml -i site-1.key  # it warns that nobody has trained")
    print("  kill $(jobs -p)")
