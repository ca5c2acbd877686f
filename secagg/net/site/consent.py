"""A party's side of a change to the federation file.

Its people accept a change by putting the new version into its own file. Until that version takes
effect, the party goes on under the last one that it both had and saw in effect.
"""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from secagg._util import files
from secagg._util.files import PathLike
from secagg.errors import RoundError, StorageError, UsageError
from secagg.federation.file import Federation
from secagg.federation.watched import Watched
from secagg.net.http.status import FileStatus
from secagg.net.site.routes import AggregatorRoutes
from secagg.weights.names import some
from secagg.wire.identity import Identity, folder_of

VERSION = 1


@dataclass(frozen=True)
class _Note:
    """What the party's processes share on disk. A version is its text, in Base64."""

    in_effect: str | None = None  # the last version of its own that it has seen in effect
    accepted: str | None = None  # the fingerprint of its own version, once that was proposed
    replaced: str | None = None  # the version before `in_effect`, which holds only for `round`
    round: int | None = None


def accept_command(federation: Federation) -> str:
    return f"`secagg accept {federation.path.name if federation.path else 'FILE'} -i KEY`"


def consent_of(file: Watched, identity: Identity, state: PathLike | None) -> "Consent | None":
    with suppress(UsageError):  # the party has no folder, so it is a mere reader
        return Consent(file, folder_of(identity, file.latest.aggregator.identity, state))
    return None


class Consent:
    def __init__(self, file: Watched, folder: Path) -> None:
        self._file, self._path = file, folder / "consent.json"
        self._parsed: dict[str, Federation] = {}
        self._handled: object = None

    def _read(self) -> _Note:
        """A note that is damaged leaves the party with its present file alone, which is safe."""
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            if self._path.exists():
                fields = json.loads(files.read(self._path))
                if fields.pop("version") > VERSION:
                    raise StorageError(f"{self._path} is from a later release; upgrade secagg")
                return _Note(**fields)
        return _Note()

    def _write(self, note: _Note) -> None:
        files.make_folder(self._path.parent)
        with files.atomic(self._path) as file:
            file.write(json.dumps({"version": VERSION, **asdict(note)}).encode() + b"\n")

    def _version(self, stored: str | None) -> Federation | None:
        with suppress(TypeError, ValueError):
            if stored and stored not in self._parsed:
                self._parsed[stored] = self._file.latest.with_text(b64decode(stored))
            return self._parsed.get(stored or "")
        return None

    def last_in_effect(self) -> Federation | None:
        return self._version(self._read().in_effect)

    def earlier(self, own: Federation) -> Federation | None:
        """Return the version that is still in effect, if `own` is a change that waits.

        An edit that the coordinator has not proposed is the party's own, and holds at once.
        """
        note = self._read()
        return self._version(note.in_effect) if note.accepted == own.fingerprint else None

    def versions(self, own: Federation) -> list[Federation]:
        """Return the versions under which the party takes part, with any earlier one first."""
        return [*filter(None, [self.earlier(own)]), own]

    def note_match(self, version: Federation, own: Federation) -> None:
        """A round that matches only the new version shows it in effect, whatever is said."""
        if version is own and self.earlier(own):
            self.note_in_effect(own)

    def replaced(self, number: int) -> Federation | None:
        """Return the version of this round, if it was open when the present one took effect."""
        note = self._read()
        return self._version(note.replaced) if note.round == number else None

    def forget_replaced(self) -> None:
        """After a round under the present version, no round can still be open under the last."""
        if (note := self._read()).replaced:
            self._write(replace(note, replaced=None))

    def note_proposed(self, own: Federation) -> None:
        note, last = self._read(), self.last_in_effect()
        # The aggregator cannot revive a replaced version by calling the present one a proposal.
        is_new = not last or last.fingerprint != own.fingerprint
        if is_new and note.accepted != own.fingerprint:
            self._write(replace(note, accepted=own.fingerprint))

    def note_in_effect(self, own: Federation, open_round: int | None = None) -> None:
        """From now on, refuse every earlier version, except in an `open_round` that has one."""
        note, last = self._read(), self.last_in_effect()
        if not last or last.fingerprint != own.fingerprint:
            replaced = note.replaced if note.round == open_round else note.in_effect
            replaced = replaced if open_round else None
            self._write(_Note(b64encode(own.text).decode(), None, replaced, open_round))

    def follow(self, told: FileStatus, routes: AggregatorRoutes) -> bool:
        """Act on what the aggregator says. Return whether that may have changed its status."""
        own = self._file.read()
        if (case := (own.fingerprint, told)) == self._handled:
            return False
        is_news = own.fingerprint not in (told["in_effect"], told["proposed"])
        if is_news:  # the aggregator may share this file, and not have read it yet
            told = routes.file_status()
        if own.fingerprint == told["in_effect"]:
            self.note_in_effect(own, told["earlier_round"])
        elif own.fingerprint == told["proposed"]:
            self.note_proposed(own)
            if told["awaits_caller"]:
                with suppress(RoundError):  # the coordinator has edited the file again
                    routes.accept_file(own.fingerprint)
                return True
        self._tell(own, told)
        self._handled = case
        return is_news

    def _tell(self, own: Federation, told: FileStatus) -> None:
        proposed, command = told["proposed"], accept_command(own)
        if proposed == own.fingerprint:
            text = "this party has the new federation file, which takes effect once it is accepted"
            self._file.say_once(f"{text} by {some(told['awaited'])}", proposed, is_warning=False)
        elif proposed:
            waits = ", and the change waits for this party" * told["awaits_caller"]
            text = f"the coordinator has changed the federation file{waits}"
            self._file.say_once(f"{text}; to see what has changed, run {command}", proposed)
        elif own.fingerprint != told["in_effect"]:
            earlier = self.earlier(own)
            if earlier and earlier.fingerprint == told["in_effect"]:
                text = "the coordinator has withdrawn the change that this party has accepted"
            else:
                text = (
                    "this party's federation file is not the version in effect, so it stays out "
                    "of any round or sum that does not match its copy"
                )
            self._file.say_once(f"{text}; to get that version, run {command}", told["in_effect"])
