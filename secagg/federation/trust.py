"""Whom a federation trusts and whom it needs, in figures and in plain words."""

from collections.abc import Iterator

from secagg.federation.file import Federation
from secagg.roles import Mode, precision


def figures(federation: Federation) -> dict[str, int]:
    committee, configuration = federation.committee, federation.configuration
    holders = len(committee.members)
    return {
        "sites": len(federation.sites),
        "sites_needed": federation.any_parameters().quorum,
        "min_clients": configuration.min_clients,
        "key_holders": holders,
        "colluding": committee.colluding,
        "may_fail_before": holders - committee.needed(configuration.mode),
        "may_fail_during": holders - committee.needed(configuration.mode),
    }


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number > 1)}"


def _share(needed: int, total: int, noun: str) -> str:
    """Return a phrase such as "2 of the 3 sites", "all 3 sites" or "the site"."""
    if needed < total:
        return f"{needed} of the {total} {noun}s"
    return {1: f"the {noun}", 2: f"both {noun}s"}.get(total, f"all {total} {noun}s")


def in_words(federation: Federation) -> list[str]:
    """Return the sentences that `secagg check` prints about trust and failures."""
    sites = _share(federation.any_parameters().quorum, len(federation.sites), "site")
    return [
        f"A round of {federation.rule} needs updates from {sites}.",
        *_collusion(federation),
        _availability(federation),
        _noise(federation) or _cohort(federation),
    ]


def _collusion(federation: Federation) -> Iterator[str]:
    members, colluding = federation.committee.members, federation.committee.colluding
    holders = _share(colluding + 1, len(members), "key holder")
    yield f"To read an update, the aggregator and {holders} must collude."
    if federation.aggregator.identity in members:
        yield f"The aggregator is itself a key holder, so it needs only {colluding} more."
    elif not colluding:
        yield "So no key holder's organisation may run the aggregator."
    else:
        yield f"If a key holder also runs the aggregator, it needs only {colluding} more."
    if federation.configuration.mode is Mode.ROBUST:
        yield (
            "Under this robust rule, the aggregator learns how the updates compare in size and "
            "direction. An aggregator that breaks the protocol can also read an update alone."
        )


def _availability(federation: Federation) -> str:
    committee, mode = federation.committee, federation.configuration.mode
    total, to_open = len(committee.members), committee.needed(mode)
    to_finish = committee.needed(mode)
    online = f"{_share(to_finish, total, 'key holder')} {'are' if to_finish > 1 else 'is'} online"
    line = f"Rounds complete as long as {online}."
    if to_open < to_finish:
        line += f" A round can also open with only {to_open}, but then none of those may fail."
    if mode is Mode.ROBUST and to_finish < total:
        line += " A key holder that fails between its shares and the measurement must come back."
    return line


def _noise(federation: Federation) -> str | None:
    if (privacy := federation.configuration.privacy) is None:
        return None
    sites = len(federation.sites)
    excess = precision.excess_noise(federation.any_parameters(), sites)
    deviation = excess * privacy.noise_multiplier * privacy.clip_norm
    deviation /= 1 if federation.configuration.summed else sites
    return (
        f"Epsilon holds even if the aggregator colludes with "
        f"{_count(privacy.colluding_clients, 'site')}. If all sites send, each value of a result "
        f"has noise of deviation {deviation:.3g}, which is {excess:.2f} times what a trusted "
        "server would add."
    )


def _cohort(federation: Federation) -> str:
    least, colluding = federation.configuration.min_clients, federation.committee.colluding
    line = f"With min_clients = {least}, a result may combine as few as {_count(least, 'update')}, "
    if least == 1:
        return line + "so it can be one site's update in clear."
    if least == 2:
        line += "so a site can subtract its own update and learn the other one."
    else:
        line += f"so {least - 1} sites that pool their own updates can work out the remaining one."
    holders = sum(member in federation.roster for member in federation.committee.members)
    if least - 1 <= min(holders, colluding):
        line += f" That is easier than reading a key; set it to {colluding + 2} or more."
    return line
