"""A file beside the aggregator's store that has the last round which the store has recorded.

A store that is emptied, deleted or put back to an earlier copy looks sound by itself.
"""

import json
from pathlib import Path

from secagg._util import files
from secagg.errors import StorageError

VERSION = 1
_NAME = "progress.json"


def note_progress(folder: Path, ended: int) -> None:
    """Call this after the store has committed, so that the file is never ahead of it."""
    with files.atomic(folder / _NAME) as file:
        file.write(json.dumps({"version": VERSION, "ended": ended}).encode() + b"\n")


def require_progress(folder: Path, ended: int | None) -> None:
    """Raise if the store is behind the file. `ended` is None if the store has no federation."""
    if not (path := folder / _NAME).exists():
        return
    try:
        fields = json.loads(files.read(path, limit=2**10))
        if fields["version"] > VERSION:
            raise StorageError(f"{path} is from a later release; upgrade secagg")
        if ended is not None and ended >= fields["ended"]:
            return
        reached = f"the federation had reached round {fields['ended'] + 1:d}"
    except (LookupError, TypeError, ValueError):
        if ended is not None:  # the store is signed and the file is not, so the store counts
            return
        reached = "a federation has run here"
    found = "is missing or empty" if ended is None else f"has gone back to round {ended + 1}"
    raise StorageError(
        f"the database {folder / 'state.sqlite'} {found}, but {reached}",
        remedies=[
            "put the latest file back if it has only been moved",
            "begin anew from a site's last model, with a new identity and another {state}",
        ],
    )
