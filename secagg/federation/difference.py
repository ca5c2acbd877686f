"""What has changed between two versions of a federation file, in plain words."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from secagg.federation.file import Federation
from secagg.federation.fingerprint import settings
from secagg.federation.parties import Member
from secagg.roles import Mode


class Change(NamedTuple):
    text: str
    weakens: bool = False  # whether it can leave a site's data less protected


# For each number that protects a site: whether more of it is safer, and what the other way means.
_SAFEGUARDS = {
    "min_clients": (True, "A result may combine fewer updates."),
    "colluding": (True, "Fewer key holders are enough to read an update with the aggregator."),
    "noise_multiplier": (True, "Each result has less noise."),
    "colluding_clients": (True, "Epsilon holds against fewer colluding sites."),
    "budget": (False, "A site may spend more epsilon."),
    "delta": (False, "Epsilon is more likely not to hold."),
}
# What a party that takes on a role can do to a site's cost.
_POWERS = {
    "site": (
        "It gets the model and every sum, and counts towards min_clients. So make sure that it is "
        "a party of its own."
    ),
    "key holder": "It holds a share of the key of every update.",
    "auditor": "It may read the records, with the metrics.",
}
# What a site gives up if one of these lists names it.
_WAIVED = {
    "may_reveal": (
        "A repeated round may go on without that site, and so reveal its update. Sums may reveal "
        "its totals too."
    ),
    "may_reveal_sums": (
        "Whoever has a sum with that site and one without it can work out its own totals, such as "
        "its counts and means. This does not apply to its training updates."
    ),
}


def changes(old: Federation, new: Federation) -> list[Change]:
    """Return every change, with those that weaken a protection first."""
    found = [
        *_members("site", old.sites, new.sites),
        *_members("key holder", old.holders, new.holders),
        *_members("auditor", old.auditors, new.auditors),
        *_by_site(old, new),
        *_waivers(old, new),
        *_privacy(old, new),
        *_settings(old, new),
    ]
    if (identity := new.aggregator.identity) != old.aggregator.identity:
        found.append(Change(f"The aggregator has a new identity, {identity.hex()}.", True))
    return sorted(found, key=lambda change: not change.weakens)


def _members(role: str, old: Sequence[Member], new: Sequence[Member]) -> Iterator[Change]:
    before, after = ({each.identity: each.name for each in members} for members in (old, new))
    gone = [name for identity, name in before.items() if identity not in after]
    for identity, name in after.items():
        if identity in before:
            if before[identity] != name:
                yield Change(f"The {role} {before[identity]!r} is renamed to {name!r}.")
        elif name in gone:
            gone.remove(name)
            text = f"The {role} {name!r} has a new identity, {identity.hex()}."
            yield Change(f"{text} Check it with its owner.", True)
        else:
            text = f"The {role} {name!r} is added, with the identity {identity.hex()}."
            yield Change(f"{text} {_POWERS[role]}", True)
    for name in gone:
        yield Change(f"The {role} {name!r} is removed.")
    is_reordered = [i for i in before if i in after] != [i for i in after if i in before]
    if is_reordered and role != "auditor":
        yield Change(f"The {role}s are in another order.")


def _by_site(old: Federation, new: Federation) -> Iterator[Change]:
    for site in new.sites:
        before = old.site_of(site.identity)
        what = f"The fixed sample count of {site.name!r}"
        yield from _value(what, before and before.degree, site.degree)
        yield from _value(f"The budget of {site.name!r}", before and before.budget, site.budget)


def _waivers(old: Federation, new: Federation) -> Iterator[Change]:
    before, after = old.configuration, new.configuration
    if after.allow_dominance and not before.allow_dominance:
        effect = "If one site has nearly all samples, the others get a close copy of its update."
        yield Change(f"allow_dominance is turned on. {effect}", True)
    elif before.allow_dominance and not after.allow_dominance:
        yield Change("allow_dominance is turned off.")
    for key, effect in _WAIVED.items():
        earlier, later = ({*(settings(each)[key] or ())} for each in (old, new))
        for site in map(bytes.fromhex, sorted(earlier ^ later)):
            name = repr(new.name_of(site) or old.name_of(site) or site.hex())
            if site.hex() in later:
                yield Change(f"{key} now names {name}. {effect}", True)
            else:
                yield Change(f"{key} no longer names {name}.")


def _privacy(old: Federation, new: Federation) -> Iterator[Change]:
    before, after = settings(old)["privacy"], settings(new)["privacy"]
    if before and after:
        for name in after:
            yield from _value(name, before[name], after[name])
    elif before:
        yield Change("[privacy] is removed. Results have no noise, and no epsilon holds.", True)
    elif after:
        values = ", ".join(f"{name} = {value}" for name, value in after.items())
        yield Change(f"[privacy] is added, with {values}.")


def _settings(old: Federation, new: Federation) -> Iterator[Change]:
    before, after = (
        settings(each)
        | {"model": each.model and each.model.name, "rounds": each.rounds}
        | {"deadline": each.deadline, "grace": each.grace, "keep_models": each.keep_models}
        for each in (old, new)
    )
    if (old.configuration.mode, new.configuration.mode) == (Mode.LINEAR, Mode.ROBUST):
        effect = "The aggregator learns how the updates compare in size and direction."
        yield Change(f"rule goes from {before['rule']} to {after.pop('rule')}. {effect}", True)
    if bool(before["privacy"]) != bool(after["privacy"]):  # a private round has no sample counts
        del after["max_degree"]
    if (digest := after.pop("model_digest")) != before["model_digest"]:
        what = f"is now {digest}" if digest else "is no longer set"
        effect = "Sites will take that model unverified, so check where it comes from."
        if not digest:
            effect = "A new site will take the first model that the aggregator gives it."
        yield Change(f"model_digest {what}. {effect}", True)
    for name in after:
        if name not in ("allow_dominance", *_WAIVED, "privacy"):
            yield from _value(name, before[name], after[name])


def _value(name: str, old: object, new: object) -> Iterator[Change]:
    if old == new:
        return
    before, after = (json.dumps(value, ensure_ascii=False) for value in (old, new))
    if old is None or new is None:
        text = f"{name} is set to {after}." if old is None else f"{name} is no longer set."
    else:
        text = f"{name} goes from {before} to {after}."
    if name in _SAFEGUARDS and isinstance(old, int | float) and isinstance(new, int | float):
        is_more_safer, effect = _SAFEGUARDS[name]
        if (new < old) == is_more_safer:
            yield Change(f"{text} {effect}", True)
            return
    yield Change(text)
