"""Checks what a record says of its cohort against what the key holders have signed."""

from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence

from secagg.audit.records import Record, SiteRecord
from secagg.federation.file import Federation
from secagg.roles import AttestedCohort, Committee, Proposal
from secagg.weights.names import some

EARLIER = "if the federation file has changed since, add the one of that time with --earlier"
Files = Sequence[Federation]  # versions of the federation file, latest first


def proposal_in(record: Record, files: Files) -> Proposal:
    return Proposal.verified(b64decode(record["seal"]["proposal"]), files[0].aggregator.identity)


def misnamed(record: Record, proposed: Proposal, files: Files) -> str | None:
    """Return a fault if the record gives a site of the proposal another name than the files do."""
    wrong = list(_misnamed(proposed.roster, record["sites"], files))
    return f"it has {some(wrong)} in another site's place; {EARLIER}" if wrong else None


def unconfirmed(
    record: Record, proposed: Proposal, files: Files, *, mixes_buckets: bool = False
) -> str | None:
    """Return a fault unless the key holders confirm who was in the record's result."""
    seal = record["seal"]
    signatures = {bytes.fromhex(h): bytes.fromhex(each) for h, each in seal["words"].items()}
    signers = AttestedCohort(seal["cohort"], signatures).signers(b64decode(seal["proposal"]))
    if fault := _too_few(signers, proposed.committee, files):
        return fault
    wrong = list(_misstated(seal["cohort"], record["sites"], mixes_buckets=mixes_buckets))
    return f"the key holders contradict what it says of {some(wrong)}" if wrong else None


def _misstated(cohort: str, sites: list[SiteRecord], *, mixes_buckets: bool) -> Iterator[str]:
    """Yield the sites whose outcomes contradict the cohort. Mixing may outvote a whole bucket."""
    inside = ("selected", "outvoted") if mixes_buckets else ("selected",)
    for site, digit in zip(sites, cohort.ljust(len(sites), "0"), strict=True):
        if site["outcome"] not in inside if digit == "1" else site["outcome"] == "selected":
            yield site["name"]


def _misnamed(roster: Iterable[bytes], sites: list[SiteRecord], files: Files) -> Iterator[str]:
    named = {(site.identity, site.name) for file in files for site in file.sites}
    known = {identity for identity, _ in named}
    for identity, site in zip(roster, sites, strict=True):
        if identity in known and (identity, site["name"]) not in named:
            yield site["name"]


def _too_few(signers: set[bytes], committee: Committee, files: Files) -> str | None:
    """Return a fault unless more key holders have signed than may collude.

    That must hold for a federation file's committee too, since a proposal's may be made up.
    """
    if len(signers.intersection(committee.members)) <= committee.colluding:
        return (
            "too few key holders confirm its cohort, so only the aggregator vouches for it; "
            "ask them why"
        )
    # An earlier file from before attestations is passed for its own rounds. Its one key holder
    # has retired, and must not be able to vouch for later ones.
    latest, *earlier = files
    trusted = [latest, *(file for file in earlier if not file.predates_attestations)]
    for own in (file.committee for file in trusted):
        if len(signers.intersection(own.members)) > own.colluding:
            return None
    return f"too few of this federation file's key holders confirm its cohort; {EARLIER}"
