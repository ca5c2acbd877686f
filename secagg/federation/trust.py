"""Whom a federation trusts and whom it needs, in figures and in plain words."""

from secagg.federation.file import Federation
from secagg.roles import Mode, precision


def figures(federation: Federation) -> dict[str, int]:
    committee, configuration = federation.committee, federation.configuration
    holders = len(committee.members)
    return {
        "protocol": 2,
        "sites": len(federation.sites),
        "sites_needed": federation.any_parameters().quorum,
        "min_clients": configuration.min_clients,
        "key_holders": holders,
        "colluding": committee.colluding,
        "may_fail_before": holders - committee.to_open(configuration.mode),
        "may_fail_during": holders - committee.to_finish(configuration.mode),
    }


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number > 1)}"


def in_words(federation: Federation) -> list[str]:
    known = figures(federation)
    needs = (
        f"A round of {federation.rule} needs {known['sites_needed']} of the {known['sites']} sites."
    )
    readers = [*_readers(federation, known), _failures(federation, known)]
    return [needs, *readers, _noise(federation) or _cohort(federation, known)]


def _noise(federation: Federation) -> str | None:
    if (privacy := federation.configuration.privacy) is None:
        return None
    sites = len(federation.sites)
    excess = precision.excess_noise(federation.any_parameters(), sites)
    deviation = excess * privacy.noise_multiplier * privacy.clip_norm
    deviation /= 1 if federation.configuration.summed else sites
    return (
        f"Epsilon holds even if the aggregator colludes with "
        f"{_count(privacy.colluding_clients, 'site')}. If all send, each value of a result has "
        f"noise of deviation {deviation:.3g}, which is "
        f"{excess:.2f} times what a trusted server would add."
    )


def _readers(federation: Federation, known: dict[str, int]) -> list[str]:
    holders, needed = known["key_holders"], known["colluding"] + 1
    lines = [
        f"To read an update, the aggregator and {needed} of the {_count(holders, 'key holder')} "
        "must collude."
    ]
    if federation.aggregator.identity in federation.committee.members:
        lines.append(f"The aggregator is one of them, so it needs only {needed - 1} more.")
    elif needed == 1:
        lines.append("So no key holder's organisation may run the aggregator.")
    else:
        lines.append(f"If one of them runs the aggregator, it needs only {needed - 1} more.")
    if federation.configuration.mode is Mode.ROBUST:
        lines.append(
            "The aggregator learns how the updates compare in size and direction. Under this "
            "robust rule, one that departs from the protocol can also read an update alone."
        )
    return lines


def _failures(federation: Federation, known: dict[str, int]) -> str:
    before, during = known["may_fail_before"], known["may_fail_during"]
    line = (
        f"A round opens with up to {_count(before, 'key holder')} missing."
        if before
        else "A round opens only with every key holder."
    )
    line += f" If all were there, {during or 'none'} may fail during it."
    if federation.configuration.mode is Mode.ROBUST and during:
        line += " One that fails between taking its shares and the measurement must come back."
    return line


def _cohort(federation: Federation, known: dict[str, int]) -> str:
    least = known["min_clients"]
    line = f"With min_clients = {least}, a result may rest on {_count(least, 'update')}, so "
    if least == 1:
        return line + "it can be one site's update in clear."
    line += (
        "a site can subtract its own and have the other's."
        if least == 2
        else f"{least - 1} sites that pool their own can work out the remaining one's."
    )
    holders = sum(member in federation.roster for member in federation.committee.members)
    if least - 1 <= min(holders, known["colluding"]):
        line += f" That takes fewer than to read a key; set it to {known['colluding'] + 2} or more."
    return line
