"""Who is in a federation, as `secagg check` lists it."""

from typing import Any

from secagg.federation.file import Federation
from secagg.federation.parties import Member


def by_role(federation: Federation) -> dict[str, tuple[Member, ...]]:
    sites, holders, auditors = federation.sites, federation.holders, federation.auditors
    return {"site": sites, "key holder": holders, "auditor": auditors}


def roles(federation: Federation, identity: bytes) -> list[str]:
    """Return every role that the file gives to this identity."""
    found = ["aggregator"] * (identity == federation.aggregator.identity)
    for role, members in by_role(federation).items():
        found += [role] * any(member.identity == identity for member in members)
    return found


def figures(federation: Federation) -> dict[str, Any]:
    at = federation.aggregator
    roster: dict[str, Any] = {"aggregator": {"url": at.url, "identity": at.identity.hex()}}
    for role, members in by_role(federation).items():
        listed = [{"name": member.name, "identity": member.identity.hex()} for member in members]
        roster[role.replace(" ", "_") + "s"] = listed
    return {"roster": roster, "fingerprint": federation.fingerprint}


def in_words(federation: Federation) -> list[str]:
    """Each identity stands before its name, so that no name can pose as an identity."""
    lines = [
        "Aggregator:",
        f"  {federation.aggregator.identity.hex()}  {federation.aggregator.url}",
    ]
    for role, members in by_role(federation).items():
        title = f"{role.capitalize()}s:"
        if not members:
            lines.append(f"{title} none")
        elif role == "key holder" and federation.committee.members == federation.roster:
            lines.append(f"{title} the sites")
        else:
            lines += [title, *(f"  {member.identity.hex()}  {member.name}" for member in members)]
    return [*lines, f"Fingerprint: {federation.fingerprint}"]
