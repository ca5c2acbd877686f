"""The text of a new federation file, with comments on the options that people change most."""

import textwrap
from collections.abc import Sequence

from secagg.federation import keys
from secagg.federation.editing import quoted, section_text
from secagg.roles import FEWEST, Configuration

Named = Sequence[tuple[str, bytes]]  # names and public identities

_TEMPLATE = """\
# Every party holds a copy of this file. It has no secrets. Paths are relative to it.
version = {version}
{model}  # the first model, which only the aggregator reads
{model_digest}  # sites accept no other first model
{rounds}  # how many results to make; leave this out to go on without end
{key_holders}
[round]
rule = {rule}  # or "geometric-median", "multi-krum(f=1)", ...
{note}{min_clients}  # the fewest updates in a result; by default it grows with the sites
# allow_dominance = true  # lets one site have nearly all samples, and the others see its update
# may_reveal = ["site-1"]  # lets a repeated round go on without this site, and reveal its update
# may_reveal_sums = ["site-1"]  # lets sums go on after it joins or leaves, and reveal its totals
{colluding}  # the most key holders that may collude with the aggregator
deadline = 3600  # seconds until a round closes without the sites that are late
# bits = 8  # for the mean: smaller uploads, at less than full precision
engine = "{engine}"  # or "seal": the same encryption by Microsoft SEAL, far slower
# server_optimiser = "momentum(beta=0.5)"  # or "adam(lr=0.01)", "yogi"

# [privacy]  # for differential privacy; secagg check then says what it costs
# clip_norm = 1.0
# noise_multiplier = 4.5
# budget = 8  # the most epsilon that a site will spend

[aggregator]
url = {url}
identity = "{aggregator}"
"""
_SITES = 'key_holders = "sites"  # every site holds a share of every key\n'


def _setting(key: str, value: object, example: object) -> str:
    """Return a key's line, which is a comment with the `example` if the key has no value."""
    return f"# {key} = {quoted(example)}" if value is None else f"{key} = {quoted(value)}"


def federation_text(
    *,
    url: str,
    aggregator: bytes,
    sites: Named,
    holders: Named,
    auditors: Named = (),
    model: str | None,
    rounds: int | None,
    rule: str,
    min_clients: int | None,
    colluding: int | None,
    note: str | None = None,
    model_digest: bytes | None = None,
) -> str:
    """Without `holders`, the sites hold the keys. `note` is a comment on `min_clients`."""
    text = _TEMPLATE.format(
        version=keys.VERSION,
        model=_setting("model", model, "model.safetensors"),
        model_digest=_setting("model_digest", model_digest and model_digest.hex(), "..."),
        rounds=_setting("rounds", rounds, 10),
        key_holders="" if holders else _SITES,
        rule=quoted(rule),
        note="".join(f"# {line}\n" for line in textwrap.wrap(note or "", 98)),
        min_clients=_setting("min_clients", min_clients, max(len(sites) // 2 + 1, FEWEST)),
        colluding=_setting("colluding", colluding, 1),
        engine=Configuration.engine,
        url=quoted(url),
        aggregator=aggregator.hex(),
    )
    for section, members in (("key_holders", holders), ("sites", sites), ("auditors", auditors)):
        for name, identity in members:
            text += section_text(section, {"name": name, "identity": identity.hex()})
    return text
