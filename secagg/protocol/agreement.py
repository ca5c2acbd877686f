"""A party's checks of a proposed round against its own configuration (spec §3).

The aggregator states the round's parameters, but no party takes them on trust.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from secagg._util.checks import shown, whole
from secagg.errors import MessageError, MismatchError, UsageError
from secagg.protocol.committee import Committee
from secagg.protocol.configuration import Configuration
from secagg.protocol.messages.proposal import Proposal, plan_digest, reference_digest, topic_of
from secagg.protocol.parameters import Parameters
from secagg.protocol.privacy import Noise
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout
from secagg.weights.weights import Weights, conformed
from secagg.wire.envelope import NOTHING

# What a round does, for each value of a flag in its parameters.
_FLAGS = {
    "summed": ("gives a mean", "gives a sum"),
    "declared": ("has fixed degrees", "lets clients state their degrees"),
    "all_pairs": ("measures norms only", "measures all distances"),
    "rooted": ("has no root update", "measures against a root update"),
}


def _disagreement(option: str, cause: str, party: bytes | None = None) -> MessageError:
    remedy = f"agree on {{{option}}}"
    return MessageError("policy", cause, option=option, party=party, remedies=[remedy])


def require_committee(proposal: Proposal, own: Committee) -> None:
    """Check [P11] or [A5]. An aggregator that chose the key holders could read every update."""
    proposed = proposal.committee
    if others := set(proposed.members) ^ set(own.members):
        holder = min(others)
        cause = f"the round lacks this party's key holder {holder.hex()[:8]}"
        if holder in proposed.members:
            cause = f"the round has the key holder {holder.hex()[:8]}, and this party does not"
        raise _disagreement("key_holders", cause, holder)
    if proposed.colluding != own.colluding:
        raise _disagreement(
            "colluding",
            f"the round tolerates {proposed.colluding} colluding key holders, and this party asks "
            f"for {own.colluding}",
        )


def require_known(proposal: Proposal, roster: Iterable[bytes]) -> None:
    """Check [P12]. An aggregator that made up clients could subtract their updates."""
    if strangers := proposal.indices.keys() - roster:
        cause = f"the proposal has the client {min(strangers).hex()[:8]}, who is not on the roster"
        raise MessageError("policy", cause, option="roster", party=min(strangers))


def require_min_clients(proposal: Proposal, min_clients: int) -> None:
    """Check [P12] or [A7]."""
    if (proposed := proposal.parameters.min_clients) < whole("min_clients", min_clients, 1):
        raise _disagreement(
            "min_clients",
            f"the round may release a result of {proposed} clients, and this party asks for "
            f"{min_clients}",
        )


def require_safeguards(proposal: Proposal, allow_dominance: bool) -> None:
    """Check [P17] or [A13]."""
    if proposal.require_safeguards().allow_dominance and not allow_dominance:
        cause = "the round lets one client's samples dominate the mean, and this party does not"
        raise _disagreement("allow_dominance", cause)


def require_may_reveal(proposal: Proposal, may_reveal: Iterable[bytes]) -> None:
    if others := proposal.require_safeguards().may_reveal.difference(may_reveal):  # [P17]
        raise _disagreement(
            "may_reveal",
            f"the round may reveal the update of {min(others).hex()[:8]}, and this party has not "
            "agreed to that",
            min(others),
        )


def require_plan(proposal: Proposal, plan: bytes | None) -> None:
    if proposal.plan != plan_digest(plan):  # [A8]
        raise MismatchError(
            "the round pins another plan, or none",
            option="plan",
            remedies=["pass {plan} with the digest of the round's plan"],
        )


def require_label(proposal: Proposal, label: bytes | None) -> None:
    if label is not None and not isinstance(label, bytes):
        raise UsageError("label must be bytes", option="label")
    if label not in (None, proposal.label):  # [A10]
        cause = f"the round has the label {shown(proposal.label)}, and not {shown(label)}"
        raise MessageError("wrong-round", cause, option="label", remedies=["agree on {label}"])


def agreed_reference(proposal: Proposal, layout: Layout, reference: Weights | None) -> Flat | None:
    """Return the client's reference in the round's layout, if it is the round's ([A8])."""

    def mismatch(cause: str, remedy: str) -> MismatchError:
        return MismatchError(cause, option="reference", remedies=[remedy])

    if proposal.reference == NOTHING:
        if reference is not None:
            raise mismatch("the round has no reference", "leave out {reference}")
        return None
    if reference is None:
        raise mismatch("the round has a reference", "pass the same model as {reference}")
    flat = conformed(reference, layout, "the reference", leads=True)
    if reference_digest(flat, layout) != proposal.reference:
        raise mismatch(
            "the reference differs from the round's",
            "fetch the current model, and keep it apart from the copy that you train",
        )
    return flat


def require_topic(proposal: Proposal, parameters: Parameters, reference: Flat | None) -> None:
    """Check [A14]. Under another topic, key holders would not see that a round is a repeat."""
    own = topic_of(parameters, proposal.aggregator, reference)
    if proposal.require_safeguards().topic != own:
        raise MessageError(
            "malformed", "the round's topic is not that of its reference or its rule"
        )


def require_kinds(layout: Layout, own: Mapping[str, str]) -> None:
    """Raise unless the round gives these tensors the kinds that this party does."""
    for name, kind in own.items():
        if (found := layout[name].kind) != kind:
            cause = f"the round takes tensor {name!r} for a {found}, and this party for a {kind}"
            raise _disagreement("kinds", cause)


def require_noise(parameters: Parameters, own: Noise | None) -> None:
    if (theirs := parameters.noise) != own:
        found, wanted = (f"has {noise}" if noise else "adds no noise" for noise in (theirs, own))
        cause = f"the round {found}, and by this party's configuration it {wanted}"
        raise _disagreement("privacy", cause)


def require_parameters(parameters: Parameters, configuration: Configuration) -> None:
    """Check [A9]: the round measures and releases what the client's configuration says."""
    own = configuration.parameter_fields(parameters.layout, parameters.clients)
    require_noise(parameters, own["noise"])
    options = {
        "mode": "rule",
        "summed": "rule",
        "limit": parameters.mode.limit_option,
        "bits": "bits",
        "declared": "max_degree",
        "degrees": "max_degree" if parameters.declared else "degrees",
        **dict.fromkeys(("all_pairs", "rooted", "reducer", "quorum"), "rule"),
    }
    for name, option in options.items():
        theirs = getattr(parameters, name)
        if theirs < own[name] if name == "quorum" else theirs != own[name]:
            raise _disagreement(
                option,
                f"the round {_described(name, theirs)}, and by this party's configuration it "
                f"{_described(name, own[name])}",
            )
    for name in sorted({*own["bounds"], *parameters.bounds}):
        found, wanted = (b.get(name, parameters.limit) for b in (parameters.bounds, own["bounds"]))
        if found != wanted:
            raise _disagreement(
                "bound",
                f"the round bounds tensor {name!r} by {found:g}, and this party's configuration "
                f"by {wanted:g}",
            )


def _described(name: str, value: Any) -> str:
    """Say what a round does if its parameter `name` has this value."""
    if name in _FLAGS:
        return _FLAGS[name][value]
    if name == "mode":
        return f"is {value}"
    if value is None:
        return "sets its own ranges" if name == "limit" else "sends each value in full"
    if name == "bits":
        return f"sends {value} bits a value"
    if name == "reducer":
        return "opens one sum" if value.name == "single" else f"opens buckets for {value}"
    return f"has the {name} {shown(value)}"
