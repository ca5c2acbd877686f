"""The commands with which a party accepts a change to the file, and the coordinator forces one."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from secagg.cli.common import as_text, connected, print_json, warn
from secagg.cli.options import AsJson, FederationFile, IdentityFile, Patience, State
from secagg.cli.orders import require_coordinator
from secagg.errors import MessageError, UsageError
from secagg.federation import difference, listing, signed
from secagg.federation.difference import Change
from secagg.federation.editing import replace_file
from secagg.federation.file import Federation
from secagg.federation.fingerprint import typed_fingerprint
from secagg.federation.watched import Watched
from secagg.net.http.status import FileStatus
from secagg.net.site.agreement import is_less_private
from secagg.net.site.consent import Consent
from secagg.net.site.remote_aggregator import RemoteAggregator


def as_figures(new: Federation, changes: list[Change]) -> dict[str, Any]:
    return {"fingerprint": new.fingerprint, "changes": [each._asdict() for each in changes]}


def print_changes(new: Federation, changes: list[Change]) -> None:
    weaker = [change.text for change in changes if change.weakens]
    others = [change.text for change in changes if not change.weakens]
    for title, lines in (
        ("Changes that can weaken a site's protection:", weaker),
        ("Other changes:" if weaker else "Changes:", others),
    ):
        if lines:
            print(title, *(f"  - {as_text(line)}" for line in lines), sep="\n")
    print(f"Fingerprint: {new.fingerprint}")


def accept(
    federation_file: FederationFile,
    identity: IdentityFile,
    fingerprint: Annotated[
        str | None,
        Option(help="Accept with no prompt, if the new file has this fingerprint."),
    ] = None,
    patience: Patience = 60,
    as_json: AsJson = False,
    state: State = None,
) -> None:
    """Fetch the coordinator's federation file, show what has changed, and ask whether to accept it.

    Your copy is then replaced, and the earlier one is kept. A running party needs no restart.
    """
    expected = None if fingerprint is None else typed_fingerprint(fingerprint)
    with connected(federation_file, identity, patience, state) as aggregator:
        own, party = aggregator.federation, aggregator.identity.public
        if party == aggregator.public and not {"site", "key holder"} & {*listing.roles(own, party)}:
            raise UsageError("a site or a key holder accepts a change; pass its key with -i")
        consent = Consent(Watched(own), aggregator.folder())
        new = signed.localised(aggregator.coordinators_file(), own, party)
        told = aggregator.routes.file_status()
        # A copy that has never been in effect may still match its rounds, as without an auditor.
        is_all_it_has = own.fingerprint != new.fingerprint and not consent.last_in_effect()
        if own.fingerprint == told["in_effect"] or is_all_it_has:
            consent.note_in_effect(own, told["earlier_round"])
        is_awaited = told["awaits_caller"]
        # A copy that was replaced by hand is compared with the version that the party has had.
        is_copied = is_awaited and own.fingerprint == new.fingerprint
        before = (is_copied and consent.last_in_effect()) or own
        changes, earlier = difference.changes(before, new), None
        is_due = bool(changes) or is_awaited or own.fingerprint != new.fingerprint
        if not as_json:
            print_changes(new, changes)
        if expected not in (None, new.fingerprint):
            raise MessageError(
                "policy",
                f"the coordinator's file has the fingerprint {new.fingerprint}, and not "
                f"{expected}, so nothing is accepted; ask the coordinator which is right",
            )
        if not listing.roles(new, party):
            raise UsageError(
                "the new file removes this party, so there is nothing for it to accept; it takes "
                "part until the change is in effect"
            )
        if is_due:
            if expected is None:
                _confirm(new, changes, as_json)
            earlier = replace_file(own, new) if new != own else None
            told = _announce(aggregator, consent, new)
            _warn_if_sitting_out(consent, new, told)
    if as_json:
        outcome = {"accepted": is_due, "in_effect": told["in_effect"] == new.fingerprint}
        others = {"awaited": told["awaited"], "earlier": earlier and str(earlier)}
        return print_json({**as_figures(new, changes), **outcome, **others})
    print(as_text(_outcome(federation_file, is_due, earlier)), as_text(_progress(new, told)))


def _confirm(new: Federation, changes: list[Change], as_json: bool) -> None:
    ask = "compare the fingerprint with the coordinator and the other parties"
    if as_json or not sys.stdin.isatty():
        cause = f"nothing is accepted yet; {ask}, and then pass theirs as --fingerprint"
        if not as_json:
            raise UsageError(cause)
        print_json({"error": cause, "exit_code": 2, **as_figures(new, changes)})
        raise typer.Exit(2)
    if not typer.confirm(f"Please {ask}. Do you accept the new file?"):
        raise UsageError("nothing is accepted, and your copy stays as it was")


def _announce(aggregator: RemoteAggregator, consent: Consent, new: Federation) -> FileStatus:
    """Tell the aggregator of the acceptance, and return what then holds."""
    consent.note_proposed(new)
    aggregator.routes.accept_file(new.fingerprint)
    if (told := aggregator.routes.file_status())["in_effect"] == new.fingerprint:
        consent.note_in_effect(new, told["earlier_round"])
    return told


def _warn_if_sitting_out(consent: Consent, new: Federation, told: FileStatus) -> None:
    if told["in_effect"] != new.fingerprint:
        earlier, until = consent.earlier(new), "until the change takes effect"
        if not earlier or earlier.fingerprint != told["in_effect"]:
            warn(f"this party has not had the version in effect, so it waits {until}")
        elif is_less_private(earlier, new):
            warn(f"the version in effect is less private, so this site sends nothing {until}")


def _outcome(path: Path, is_accepted: bool, earlier: Path | None) -> str:
    if earlier:
        return f"Accepted. Wrote {path}, and kept the earlier version as {earlier.name}."
    return "Accepted." if is_accepted else f"{path} is up to date."


def _progress(new: Federation, told: FileStatus) -> str:
    if told["in_effect"] == new.fingerprint:
        return "This version is in effect."
    return f"The change waits for: {', '.join(told['awaited'])}."


def force(
    federation_file: FederationFile,
    identity: IdentityFile,
    patience: Patience = 60,
    as_json: AsJson = False,
) -> None:
    """Put the coordinator's changed file into effect, although some parties have not accepted it.

    Those stay out of any round or sum that does not match their copies, until they accept it.
    """
    with connected(federation_file, identity, patience) as aggregator:
        require_coordinator(aggregator)
        own, told = aggregator.federation.fingerprint, aggregator.routes.file_status()
        if told["proposed"] and own == told["in_effect"]:
            raise UsageError(f"{federation_file} lacks the change; name the aggregator's own file")
        aggregator.routes.force_file(own)
    if as_json:
        return print_json({"fingerprint": own, "without": told["awaited"]})
    print(f"The file with the fingerprint {own} is in effect.")
    if names := ", ".join(told["awaited"]):
        print(as_text(f"These parties may miss rounds until they run `secagg accept`: {names}."))
