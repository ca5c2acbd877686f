"""The coordinator's commands, which take the aggregator's identity."""

from pathlib import Path
from typing import Annotated

from typer import Option

from secagg.cli.common import connected, print_json
from secagg.cli.options import AsJson, FederationFile, IdentityFile, Patience
from secagg.cli.status import summary
from secagg.errors import UsageError
from secagg.net.site.remote_aggregator import RemoteAggregator


def _require_coordinator(aggregator: RemoteAggregator) -> None:
    if aggregator.identity.public != aggregator.public:
        raise UsageError("only the coordinator can order that; pass the aggregator's key with -i")


def _pause(file: Path, identity: Path, patience: float, as_json: bool, *, is_paused: bool) -> None:
    with connected(file, identity, patience) as aggregator:
        _require_coordinator(aggregator)
        aggregator.routes.order_pause(is_paused=is_paused)
        status = aggregator.wait(lambda now: now["phase"] != "waiting" or now["problem"])
    print_json(status) if as_json else print(summary(status))


def pause(
    federation_file: FederationFile,
    identity: IdentityFile,
    patience: Patience = 60,
    as_json: AsJson = False,
) -> None:
    """Let the open round end, and open no other until `secagg resume`. The sites wait."""
    _pause(federation_file, identity, patience, as_json, is_paused=True)


def resume(
    federation_file: FederationFile,
    identity: IdentityFile,
    patience: Patience = 60,
    as_json: AsJson = False,
) -> None:
    """Open rounds again after `secagg pause`."""
    _pause(federation_file, identity, patience, as_json, is_paused=False)


def rollback(
    federation_file: FederationFile,
    identity: IdentityFile,
    to: Annotated[int, Option(min=0, help="The last good round, or 0 for the first model.")],
    patience: Patience = 60,
    as_json: AsJson = False,
) -> None:
    """Go on from a past model. This ends the open round, and the undone rounds no longer count."""
    with connected(federation_file, identity, patience) as aggregator:
        _require_coordinator(aggregator)
        before = aggregator.status()["ended"]
        aggregator.routes.order_rollback(to)
        status = aggregator.wait(lambda now: now["rollback"] is None)
        records, _ = aggregator.audit_log().inspect(before + 1)
    number = next((r["round"] for r in records if r.get("restored") == to), status["model"])
    if as_json:
        return print_json({"round": number, "restored": to, "released": status["released"]})
    what = f"round {to}'s model" if to else "the first model"
    print(f"Round {number} has gone back to {what}. {summary(status)}")
    if not aggregator.federation.configuration.privacy:
        print(
            "The next round needs the same sites and sample counts as the earlier result from that "
            "model, because the difference between two results could reveal an update. "
            "`secagg check` says what happens if a site is missing."
        )
