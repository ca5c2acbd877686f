"""Whom a federation trusts and whom it needs, in figures and in plain words."""

from collections.abc import Iterable, Iterator

from secagg.federation.file import Federation
from secagg.roles import FEWEST, Mode, precision, verifiable

_VERIFIED = {
    "result": (
        "Each site verifies that every result follows from the sites' signed uploads. To falsify "
        "one, the aggregator needs a site's help."
    ),
    "weighted sum": (
        "Each site verifies that every result is a weighted sum of the sites' signed uploads, but "
        "not that the rule chose its weights."
    ),
    "participants": (
        "Under this rule, sites can verify only who took part. They take the aggregator's word "
        "for the values of each result."
    ),
}


def figures(federation: Federation) -> dict[str, int]:
    committee, configuration = federation.committee, federation.configuration
    holders = len(committee.members)
    return {
        "sites": len(federation.sites),
        "sites_needed": federation.any_parameters().quorum,
        "min_clients": configuration.min_clients,
        "key_holders": holders,
        "colluding": committee.colluding,
        "key_holders_needed": committee.needed(configuration.mode),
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
        *_verification(federation),
        *([noise] if (noise := _noise(federation)) else _safeguards(federation)),
        "A sum by site.sum needs every site, and every site and the aggregator learn its result.",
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
            "direction."
        )


def _verification(federation: Federation) -> Iterator[str]:
    yield _VERIFIED[verifiable(federation.any_parameters())]
    if federation.model and not federation.model_digest:
        yield (
            "The file has no model_digest, so each site takes the first model that the aggregator "
            "gives it, logs its digest, and accepts no other."
        )


def _availability(federation: Federation) -> str:
    committee, mode = federation.committee, federation.configuration.mode
    total, needed = len(committee.members), committee.needed(mode)
    online = f"{_share(needed, total, 'key holder')} {'are' if needed > 1 else 'is'} online"
    line = f"Rounds complete as long as {online}."
    if mode is Mode.ROBUST and needed < total:
        line += " A key holder that fails between its shares and the measurement must come back."
    return line


def _noise(federation: Federation) -> str | None:
    if (privacy := federation.configuration.privacy) is None:
        return None
    sites = len(federation.sites)
    excess = precision.excess_noise(federation.any_parameters(), sites)
    deviation = excess * privacy.noise_multiplier * privacy.clip_norm
    deviation /= sites
    return (
        f"Epsilon holds even if the aggregator colludes with "
        f"{_count(privacy.colluding_clients, 'site')}. If all sites send, each value of a result "
        f"has noise of deviation {deviation:.3g}, which is {excess:.2f} times what a trusted "
        "server would add."
    )


def _safeguards(federation: Federation) -> Iterator[str]:
    """Say what keeps a result without noise from being a close copy of one update."""
    configuration = federation.configuration
    yield _cohort(federation)
    if configuration.min_clients > 1:
        if configuration.mode is Mode.ROBUST:
            yield _outvoting(federation)
        yield _dominance(federation)
        yield _repeats(federation)
    if waived := configuration.may_reveal:
        yield (
            f"may_reveal waives the rule on repeats for {_names(federation, waived)}. If such a "
            "site is missing from a repeated round, whoever has both results can work out its "
            "update."
        )
    if waived := federation.may_reveal_sums:
        yield (
            f"may_reveal_sums names {_names(federation, waived)}. Whoever has a sum with such a "
            "site and one without it can work out that site's totals."
        )


def _names(federation: Federation, sites: Iterable[bytes]) -> str:
    return ", ".join(sorted(repr(federation.name_of(site) or site.hex()[:8]) for site in sites))


def _senders(federation: Federation) -> int:
    return len(federation.sites) - len(federation.configuration.left_out)


def _outvoting(federation: Federation) -> str:
    configuration = federation.configuration
    senders, least = _senders(federation), configuration.min_clients
    if federation.any_parameters().reducer.name != "single":
        return (
            f"The rule compares the means of buckets of {least} sites or more, so one bad site "
            "spoils its whole bucket."
        )
    if senders == least:
        return "Every result needs every site, so the rule cannot drop a bad one."
    return (
        f"If all sites send, the rule can drop at most {_count(senders - least, 'bad site')}, "
        f"since a result must give a like weight to {least} updates."
    )


def _dominance(federation: Federation) -> str:
    configuration = federation.configuration
    weighs_updates = configuration.mode is Mode.LINEAR
    if configuration.allow_dominance:
        return (
            "allow_dominance waives the rule on sample counts. If one site has nearly all samples, "
            f"the others get a close copy of its {'update and ' * weighs_updates}metrics."
        )
    aside = "the largest count" + " and the next" * (configuration.min_clients > 2)
    return (
        f"{'A round fails' if weighs_updates else 'A metric gets no mean'} if one site's sample "
        f"count dominates: without {aside}, the rest must add up to 5% of the largest."
    )


def _repeats(federation: Federation) -> str:
    configuration = federation.configuration
    line = "After a rollback, the next round needs the same sites and sample counts as before"
    line += ", since the difference between two results could reveal an update. "
    more = min(configuration.min_clients, FEWEST) - 1
    if _senders(federation) - 1 - more >= federation.any_parameters().quorum:
        return (
            line
            + f"If one site is missing, the aggregator tries to hide it by leaving out {more} more."
        )
    return line + "If one site is missing, the round fails unless may_reveal names that site."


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
