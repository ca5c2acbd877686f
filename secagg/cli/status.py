"""The command that shows where a federation stands."""

from typing import Annotated

from typer import Option

from secagg.audit import spending
from secagg.audit.records import Record
from secagg.cli.common import as_text, connected, print_json, print_table, warn
from secagg.cli.options import AsJson, FederationFile, IdentityFile, Patience, State
from secagg.errors import MessageError
from secagg.federation.file import Federation
from secagg.net.http.status import FileStatus, RoundStatus, Status
from secagg.net.site.consent import accept_command

_REQUESTS = {"offer": "offers", "answer": "answers", "metrics": "sums of the metrics"}


def summary(status: Status) -> str:
    if evaluation := status["evaluation"]:
        progress = _progress(evaluation, status)
        return f"The federation has finished, and evaluates its model. {progress}"
    if not status["trains"]:
        return f"The federation has no model to train. Sums so far: {status['sums']}."
    if status["phase"] == "finished":
        return f"The federation has finished, with {status['released']} results."
    if status["phase"] == "paused":
        return (
            f"The federation is paused until `secagg resume`. Results so far: {status['released']}."
        )
    if status["round"] is None:
        return as_text(f"Round {status['ended'] + 1} has not opened yet.{_holders(status)}")
    pause = " The federation pauses after it." if status["paused"] else ""
    return _progress(status, status) + pause


def _holders(status: Status) -> str:
    if not (status["request"] and (names := ", ".join(status["awaited_holders"]))):
        return ""
    return f" Waiting for the key holders' {_REQUESTS[status['request']]}: {names}."


def _progress(current: Status | RoundStatus, status: Status) -> str:
    phase, left = current["phase"], f"{current['seconds_left']:,} more seconds"
    sent = f"Sent: {', '.join(current['sent']) or 'nobody yet'}."
    if not current["joined"]:
        text = "is open. Its deadline runs from when the first site joins."
    elif phase == "stating":
        text = f"takes statements for {left}."
    elif phase == "ranging":
        text = "has its statements, and sets its ranges with the key holders."
    elif phase == "open" and not status["request"]:
        text = f"is open for {left}. {sent}"
    else:
        text = f"has closed. {sent}"
    if awaited := ", ".join(current["awaited"]):
        text += f" Waiting for: {awaited}."
    for name, why in current["refused"].items():
        text += f" {name} has refused the round: {why}."
    return as_text(f"Round {current['round']} {text}{_holders(status)}")


def _of_the_file(told: FileStatus, own: Federation) -> list[str]:
    """Say whether a change to the file waits, and whether the caller's copy is out of date."""
    lines, command = [], accept_command(own)
    if proposed := told["proposed"]:
        lines.append(
            f"A change to the federation file, with the fingerprint {proposed}, has not taken "
            f"effect. It waits for: {', '.join(told['awaited'])}."
        )
        if told["awaits_caller"]:
            lines.append(f"To see what has changed, and to accept it, run {command}.")
    elif own.fingerprint != told["in_effect"]:
        lines.append(f"Your federation file is not the version in effect; run {command}.")
    return [as_text(line) for line in lines]


def _print_pending(told: FileStatus, own: Federation, as_json: bool) -> None:
    if as_json:
        return print_json({"file": told})
    print(*_of_the_file(told, own), "This party is not a member yet.", sep="\n")


def print_metrics(record: Record) -> None:
    if metrics := record.get("metrics"):
        rows = (
            [name, f"{mean:.7g}", record["metric_sites"][name]] for name, mean in metrics.items()
        )
        print_table(["metric", "mean", "sites"], rows)
    if note := record.get("metrics_note"):
        print(as_text(f"Note on the metrics: {note}."))


def _print_record(record: Record) -> None:
    unsigned = "" if record["signed"] else " (unsigned)"
    title = f"Round {record['round']} {record['outcome']} at {record['ended']}{unsigned}."
    warning = f"Warning: {record['warning']}" if record.get("warning") else ""
    print(as_text(f"{title} {record['reason'] or warning}"))
    if sites := record["sites"]:
        keys = ["outcome", "coefficient", "reason"]
        if "coefficient" not in sites[0]:  # only the aggregator may read these
            keys.remove("coefficient")
        print_table(["site", *keys], ([site.get(key) for key in ("name", *keys)] for site in sites))
    for holder in record.get("excluded", ()):
        print(
            as_text(f"The round went on without key holder {holder['name']}: {holder['reason']}.")
        )
    print_metrics(record)
    print()


def status(
    federation_file: FederationFile,
    identity: IdentityFile,
    last: Annotated[int, Option(min=0, help="How many ended rounds to show.")] = 5,
    patience: Patience = 5,
    as_json: AsJson = False,
    state: State = None,
) -> None:
    """Show the open round, and the last ones' metrics and what became of each site's update."""
    with connected(federation_file, identity, patience, state) as aggregator:
        audit_log, own, now = aggregator.audit_log(), aggregator.identity.public, None
        federation, file = aggregator.federation, aggregator.routes.file_status()
        try:
            if own not in federation.parties and federation.is_auditor(own):
                checkpoint = audit_log.checkpoint()  # an auditor may not read the status
                ended, released = checkpoint.ended, checkpoint.released
            else:
                now = aggregator.routes.status()
                ended, released = now["ended"], now["released"]
        except MessageError as error:
            if error.code != "pending":
                raise
            return _print_pending(file, federation, as_json)
        first = ended - last + 1
        records, faults = audit_log.inspect(1 if federation.configuration.privacy else first)
        past = None
        if federation.configuration.privacy:
            past = spending.Past(records, ended, released, audit_log.sums.verdict([federation]))
    privacy = spending.figures(federation, past, aggregator.identity, state)
    records = [record for record in records if record["round"] >= first]
    if faults:
        warn(as_text(audit_log.explained(faults[0])))
    if as_json:
        told = {"records": records, "faults": [f.to_json() for f in faults], "privacy": privacy}
        return print_json(
            {"ended": ended, "released": released, "file": file, **(now or {}), **told}
        )
    for record in records:
        _print_record(record)
    for line in spending.in_words(privacy) if privacy else ():
        print(line)
    usual = now["problem"] if now and now["request"] == "offer" else None  # at any start
    for problem in now["health"] if now else ():
        print(as_text(f"Note: {problem}." if problem == usual else f"Unhealthy: {problem}"))
    for line in _of_the_file(file, federation):
        print(line)
    print(summary(now) if now else f"{ended} rounds have ended.")
    if now and now["sum"]:
        print(as_text(now["sum"]))
