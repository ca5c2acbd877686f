"""Commands that read the whole audit log, to verify it or to make a report of it."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from secagg._util import files
from secagg.audit import bundle, spending
from secagg.audit.records import ranges
from secagg.audit.verdict import Verdict
from secagg.cli.common import as_text, connected, print_json, warn
from secagg.cli.options import AsJson, FederationFile, IdentityFile, Patience, State
from secagg.errors import UsageError
from secagg.federation.file import Federation

Earlier = Annotated[
    list[Path] | None,
    Option(help="An earlier version of the federation file, for the rounds under it."),
]
_FAULTY = 3  # the exit code, as for any message that is refused


def _files(current: Path, earlier: list[Path] | None) -> list[Federation]:
    return [Federation.load_past(path) for path in (current, *(earlier or ()))]


def _outcome(verdict: Verdict) -> dict[str, Any]:
    return {
        "verified": not verdict.faults,
        "rounds": verdict.checkpoint.ended,
        "head": verdict.checkpoint.digest,
        "faults": [fault.to_json() for fault in sorted(verdict.faults)],
        "confirmed": verdict.confirmed,
        "unconfirmed": verdict.unconfirmed,
        "unsigned": verdict.unsigned,
        "models": verdict.models,
        "verified_by": {str(n): sorted(names) for n, names in verdict.endorsed.sites.items()},
        "sums": verdict.sums.checkpoint.ended,
        "sums_head": verdict.sums.checkpoint.digest,
        "confirmed_sums": verdict.sums.confirmed,
    }


def _print(verdict: Verdict) -> None:
    for fault in sorted(verdict.faults):
        print(as_text(f"Fault in {fault}."))
    for numbers, what in (
        (verdict.confirmed, "Cohorts that the key holders confirm"),
        (verdict.unconfirmed, "Cohorts that only the aggregator vouches for"),
        (verdict.unsigned, "Records that were stored without a signature"),
    ):
        if numbers:
            print(f"{what}: {ranges(numbers)}.")
    for line in verdict.endorsed.in_words():
        print(as_text(line))
    if confirmed := verdict.sums.confirmed:
        print(f"Sums that the key holders confirm: {ranges(confirmed, 'sum')}.")
    if verdict.checkpoint.kept:
        print(f"Models that match their records: {ranges(verdict.models) or 'none was checked'}.")
    if verdict.faults:
        return print("The audit log does not verify.")
    if (last := verdict.checkpoint).ended or not verdict.sums.checkpoint.ended:
        print(f"The audit log verifies up to round {last.ended}, whose digest is {last.digest}.")
    if (sums := verdict.sums.checkpoint).ended:
        print(f"The audit log verifies up to sum {sums.ended}, whose digest is {sums.digest}.")


def verify(
    federation_file: FederationFile,
    identity: Annotated[
        Path | None, Option("--identity", "-i", help="A party's key, or an auditor's.")
    ] = None,
    export: Annotated[
        Path | None, Option(help="Also write the log and any models to this zip file.")
    ] = None,
    from_bundle: Annotated[
        Path | None, Option("--bundle", help="Check an exported file, with no key or aggregator.")
    ] = None,
    earlier: Earlier = None,
    patience: Patience = 60,
    as_json: AsJson = False,
    state: State = None,
) -> None:
    """Check the records, the cohort attestations and the models, and list who verified what."""
    if federation_file.suffix.lower() == ".zip":
        raise UsageError(f"name the federation file first, and then --bundle {federation_file}")
    federations = _files(federation_file, earlier)
    if from_bundle and not export:
        verdict = bundle.verified(from_bundle, federations)
    elif identity and not from_bundle:
        with (
            connected(federation_file, identity, patience, state) as aggregator,
            bundle.writing(export, aggregator.identity) if export else nullcontext() as writer,
        ):
            own, audit_log = aggregator.identity.public, aggregator.audit_log()
            with_models = own in (aggregator.public, *federations[0].roster)
            verdict = audit_log.verdict(federations, own, with_models=with_models, export=writer)
    else:
        raise UsageError("give -i KEY, with or without --export; or else --bundle FILE")
    print_json(_outcome(verdict)) if as_json else _print(verdict)
    if verdict.faults:
        raise typer.Exit(_FAULTY)


def report(
    federation_file: FederationFile,
    identity: IdentityFile,
    output: Annotated[Path, Option("--output", "-o", help="The HTML file to write.")],
    earlier: Earlier = None,
    patience: Patience = 60,
    as_json: AsJson = False,
    state: State = None,
) -> None:
    """Write one page with the learning curves, each site's outcomes, the changes and the times."""
    from secagg.report import page  # the other commands need no templates

    if output.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"the report is a web page; end {output} in .html")
    federations = _files(federation_file, earlier)
    with connected(federation_file, identity, patience, state) as aggregator:
        own = aggregator.identity.public
        verdict = aggregator.audit_log().verdict(federations, own, with_models=False)
    records, checkpoint = list(verdict.chain.sound.values()), verdict.checkpoint
    past = spending.Past(records, checkpoint.ended, checkpoint.released, verdict.sums)
    privacy = spending.figures(federations[0], past, aggregator.identity, state)
    text, notes = page(federations[0], own, verdict, privacy)
    with files.atomic(output) as file:
        file.write(text.encode())
    if as_json:
        told = {"verified": not verdict.faults, "notes": notes, "privacy": privacy}
        print_json({"output": str(output), **told})
    else:
        print(*map(as_text, notes), f"Wrote the report to {output}.", sep="\n")
    if verdict.faults:
        warn("the audit log does not verify; the report says where")
        raise typer.Exit(_FAULTY)
