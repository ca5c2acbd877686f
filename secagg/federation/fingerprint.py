"""A federation file's fingerprint, which is the same for any two copies that mean the same.

People compare it by telephone and the parties store it, so its encoding must never change.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from secagg._util.checks import shown
from secagg.errors import UsageError
from secagg.federation import rulespec

if TYPE_CHECKING:
    from secagg.federation.file import Federation

# The coordinator could search for two files with one fingerprint, which takes half of the bits.
_DIGITS = 32


def _by_tensor(option: object) -> object:
    if isinstance(option, Mapping):
        return {str(name): value for name, value in option.items()}
    return option


def settings(federation: "Federation") -> dict[str, Any]:
    """Return the settings on which the parties must agree, with the defaults filled in."""
    own, optimiser = federation.configuration, federation.optimiser
    return {
        "model_digest": federation.model_digest and federation.model_digest.hex(),
        "rule": rulespec.canonical(own.rule),
        "server_optimiser": optimiser and str(optimiser),
        "min_clients": own.min_clients,
        "allow_dominance": own.allow_dominance,
        "may_reveal": sorted(site.hex() for site in own.may_reveal),
        "may_reveal_sums": sorted(site.hex() for site in federation.may_reveal_sums) or None,
        "colluding": own.colluding,
        "bound": _by_tensor(own.bound),
        "max_norm": own.max_norm,
        "bits": own.bits,
        "max_degree": own.max_degree,
        "kinds": _by_tensor(own.kinds) or None,
        "privacy": own.privacy and asdict(own.privacy) | {"budget": federation.budget},
    }


def fingerprint_of(federation: "Federation") -> str:
    """Return 128 bits as eight groups of four hexadecimal digits.

    The order of the sites and of the key holders counts, because it gives them their indices.
    """
    agreed = {name: value for name, value in settings(federation).items() if value is not None}
    agreed |= {
        "aggregator": federation.aggregator.identity.hex(),
        "sites": [(each.name, each.identity.hex(), each.degree) for each in federation.sites],
        "key_holders": [(each.name, each.identity.hex()) for each in federation.holders],
        "auditors": sorted((each.name, each.identity.hex()) for each in federation.auditors),
    }
    digest = sha256(b"secagg federation 1" + json.dumps(agreed, sort_keys=True).encode())
    return _grouped(digest.hexdigest()[:_DIGITS])


def _grouped(digits: str) -> str:
    return "-".join(re.findall("....", digits))


def typed_fingerprint(text: str) -> str:
    """Read a fingerprint in either case, and with any punctuation between its digits."""
    if not re.fullmatch(f"[0-9a-f]{{{_DIGITS}}}", digits := re.sub(r"\W", "", text).lower()):
        raise UsageError(
            f"{shown(text)} is no fingerprint; give all {_DIGITS} digits that `secagg check` prints"
        )
    return _grouped(digits)
