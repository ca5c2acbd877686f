"""`Charter`: what a proposal states in every protocol, and each party's checks of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

from secagg._util.binary import pack, raw, text
from secagg._util.checks import shown, whole
from secagg.encoding.base import Encoding
from secagg.errors import MessageError, MismatchError, UsageError
from secagg.protocol.privacy import Noise
from secagg.protocol.terms import Policy, Terms
from secagg.weights.dtypes import NAMES
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout
from secagg.weights.weights import conformed
from secagg.wire.envelope import NOTHING, Hash


def plan_digest(plan: object) -> bytes:
    if plan is not None and (not isinstance(plan, bytes) or len(plan) != 32):
        raise UsageError("plan must be the 32 bytes of Plan.digest", option="plan")
    return plan or NOTHING


def reference_digest(reference: Flat | None, layout: Layout, hash: Hash = sha256) -> bytes:
    if reference is None:
        return NOTHING
    digest = hash()
    for tensor in layout.stored:
        values = reference[tensor.name]
        digest.update(text(tensor.name) + pack("BQ", NAMES.index(values.dtype.name), values.size))
        digest.update(raw(values))
    return bytes(digest.digest())


@dataclass(frozen=True, kw_only=True)
class Outline:
    """A charter without the model's layout, which is all that a key holder must know."""

    aggregator: bytes
    roster: tuple[bytes, ...]
    terms: Policy
    reference: bytes  # a digest, as the plan is; NOTHING for none
    plan: bytes
    label: bytes

    def __post_init__(self) -> None:
        if len(self.roster) != self.terms.clients:
            cause = f"the roster has {len(self.roster)} members, and the job {self.terms.clients}"
            raise UsageError(cause, option="roster")
        if len(self.members) != len(self.roster):
            raise UsageError(
                "the roster names an identity twice; each member needs its own", option="roster"
            )

    @cached_property
    def members(self) -> dict[bytes, int]:
        return {member: index for index, member in enumerate(self.roster)}

    def require_min_clients(self, min_clients: int) -> None:
        if self.terms.min_clients < whole("min_clients", min_clients, 1):
            raise MessageError(
                "policy",
                f"the round may release a result of {self.terms.min_clients} clients, and this "
                f"party asks for {min_clients}",
                option="min_clients",
                remedies=["agree on {min_clients}"],
            )

    def require_policy(self, own: dict[str, Any]) -> None:
        """`own` has a party's fields of a `Policy`. It may be asked for less than it allows."""
        terms = self.terms
        self.require_noise(own["noise"])
        options = {"mode": "rule", "summed": "rule", "limit": terms.mode.limit_option}
        options |= {
            "declared": "max_degree",
            "degrees": "max_degree" if terms.declared else "degrees",
        }
        options |= {"all_pairs": "rule", "rooted": "rule", "reducer": "rule", "quorum": "rule"}
        for name, option in options.items():
            theirs = getattr(terms, name)
            if theirs < own[name] if name == "quorum" else theirs != own[name]:
                raise MessageError(
                    "policy",
                    f"the round {_described(name, theirs)}, and by this party's settings it "
                    f"{_described(name, own[name])}",
                    option=option,
                    remedies=[f"agree on {{{option}}}"],
                )

    def require_noise(self, own: Noise | None) -> None:
        if (theirs := self.terms.noise) != own:
            found, wanted = (
                f"has {noise}" if noise else "adds no noise" for noise in (theirs, own)
            )
            cause = f"the round {found}, and by this party's settings it {wanted}"
            raise MessageError("policy", cause, option="privacy", remedies=["agree on {privacy}"])

    def require_label(self, label: bytes | None) -> None:
        if label is not None and not isinstance(label, bytes):
            raise UsageError("label must be bytes", option="label")
        if label not in (None, self.label):
            cause = f"the round has the label {shown(self.label)}, and not {shown(label)}"
            raise MessageError("wrong-round", cause, option="label", remedies=["agree on {label}"])

    def require_plan(self, plan: bytes | None) -> None:
        if self.plan != plan_digest(plan):
            raise MismatchError(
                "the round pins another plan, or none",
                option="plan",
                remedies=["pass {plan} with the digest of the round's plan"],
            )


@dataclass(frozen=True, kw_only=True)
class Charter(Outline):
    terms: Terms
    hash: Hash = sha256  # of the reference's digest

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference == NOTHING:
            self.terms.mode.check_without_reference(self.terms)

    def require_bounds(self, own: Mapping[str, float]) -> None:
        """After `require_policy`, which has compared the largest."""
        limit, theirs = self.terms.limit, self.terms.bounds
        for name in sorted({*own, *theirs}):
            if (found := theirs.get(name, limit)) != (wanted := own.get(name, limit)):
                cause = (
                    f"the round bounds tensor {name!r} by {found:g}, and this party's settings by "
                    f"{wanted:g}"
                )
                raise MessageError("policy", cause, option="bound", remedies=["agree on {bound}"])

    def require_kinds(self, own: Mapping[str, str]) -> None:
        for name, kind in own.items():
            if (found := self.terms.layout[name].kind) != kind:
                cause = (
                    f"the round takes tensor {name!r} for a {found}, and this party for a {kind}"
                )
                raise MessageError("policy", cause, option="kinds", remedies=["agree on {kinds}"])

    def has_reference(self, model: Flat) -> bool:
        return self.reference == reference_digest(model, model.layout, self.hash)

    def encoding(self, reference: Any) -> Encoding:
        """A client's or a key holder's encoding, once its reference is seen to be the round's."""
        terms = self.terms
        if self.reference == NOTHING:
            if reference is not None:
                raise _other_reference("the round has no reference", "leave out {reference}")
            return terms.mode.encoding(terms, None)
        if reference is None:
            raise _other_reference(
                "the round has a reference", "pass the same model as {reference}"
            )
        flat = conformed(reference, terms.layout, "the reference", leads=True)
        if reference_digest(flat, terms.layout, self.hash) != self.reference:
            raise _other_reference(
                "the reference differs from the round's",
                "fetch the current model, and keep it apart from the copy that you train",
            )
        return terms.mode.encoding(terms, flat)


def _described(name: str, value: Any) -> str:
    """One field of a `Policy`, as what a round does."""
    flags = {
        "summed": ("gives a mean", "gives a sum"),
        "declared": ("has fixed degrees", "lets clients state their degrees"),
        "all_pairs": ("measures norms only", "measures all distances"),
        "rooted": ("has no root update", "measures against a root update"),
    }
    if name in flags:
        return flags[name][value]
    if name == "mode":
        return f"is {value.name}"
    if name == "reducer":
        return "opens one sum" if value.name == "single" else f"opens buckets for {value}"
    return f"has the {name} {shown(value)}"


def _other_reference(cause: str, remedy: str) -> MismatchError:
    return MismatchError(cause, option="reference", remedies=[remedy])
