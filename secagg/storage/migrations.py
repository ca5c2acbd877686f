"""Everything that reads what earlier releases stored. No other module knows those formats.

Protocol 1, which those releases ran by default, had one key holder that signed each result.
docs/formats.md describes what remains of it on disk.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from secagg._util.binary import Bytes, Reader, raw
from secagg.errors import MessageError, StorageError, UsageError
from secagg.roles import STATE, Announcement, Committee, Configuration, ReleaseReader, read_fields
from secagg.storage.store import Store
from secagg.weights import Layout, Weights
from secagg.weights.flat import Flat, byte_size
from secagg.weights.weights import weights_over
from secagg.wire.identity import Identity, is_signed

_PROPOSAL, _ANNOUNCEMENT, _RELEASE = 0, 1, 6  # subjects
_HEADER = 114  # bytes
_FROM_BACKUP = "have the aggregator's state folder restored from a backup"


def is_protocol_1(message: bytes) -> bool:
    return message.startswith(b"SAMG\1")


def _reader(data: Bytes) -> Reader:
    return Reader(data, "the stored result", _FROM_BACKUP)


def _opened(data: Bytes, subject: int, sender: bytes, *place: object) -> tuple[Reader, bytes]:
    """Verify a protocol 1 message, and return its body and its digest.

    `place` is the round's id, the series and the index, or as many of those as must match.
    """
    reader = _reader(data)
    reader.preamble(b"SAMG", 1)
    found, round_id, _, series, index, length = reader.unpack("B32s32s32sIQ")
    body, signature = reader.take(length), reader.one("64s")
    reader.end()
    signed = bytes(data[:_HEADER]) + sha256(body).digest()
    is_in_place = (found, round_id, series, index)[: 1 + len(place)] == (subject, *place)
    if not (is_in_place and is_signed(sender, signature, signed)):
        raise MessageError("signature", f"{reader.what} is altered, or is another federation's")
    return _reader(body), sha256(signed).digest()


def protocol_1_model(messages: list[bytes], aggregator: bytes, number: int) -> Weights:
    """Read round `number`'s result from its announcement and release.

    The key holder signed those, and the aggregator signed the proposal that names the key holder.
    """
    announcement, head, *parts = messages + [b""] * (2 - len(messages))
    (outer := _reader(announcement)).take(_HEADER)
    proposal, _ = _opened(outer.blob(), _PROPOSAL, aggregator)
    key_holder, _, label = proposal.one("32s"), proposal.take(96), proposal.blob()
    if label != b"round %d" % number:
        raise MessageError("wrong-round", f"the stored result is not round {number}'s")
    read_fields(proposal)  # the round's parameters
    layout = Layout.read(proposal)
    _, round_id = _opened(announcement, _ANNOUNCEMENT, key_holder)
    _, series = _opened(head, _RELEASE, key_holder, round_id)
    buffer = bytearray()
    for index, part in enumerate(parts, 1):
        buffer += _opened(part, _RELEASE, key_holder, round_id, series, index)[0].rest()
    if len(buffer) != byte_size(layout):
        raise MessageError("missing", "a part of the stored result is missing")
    return weights_over(Flat(layout, buffer=np.frombuffer(buffer, np.uint8)))


def unhashed_result(release: Iterable[bytes], announcement: Announcement) -> Weights:
    """Read the release of a round whose clients signed no hashes. It has only the values.

    The aggregator's signature is all that vouches for them.
    """
    reader, values = (
        ReleaseReader(release, announcement),
        Flat(announcement.parameters.result_layout),
    )
    reader.into(raw(values.buffer))
    reader.end()
    return weights_over(values)


def why_open_round_is_lost(store: Store, aggregator: bytes) -> str | None:
    """Return the reason for the record if the aggregator's open round cannot be resumed."""
    if is_protocol_1(announcement := store.get_bytes("open/announcement")):
        return "it was open under protocol 1 when the aggregator was upgraded"
    with suppress(MessageError):  # no round is open, or its replay will report the damage
        proposal = Announcement.verified(announcement, aggregator).proposal
        if proposal.parameters.summed or not proposal.is_current:
            return "it was open when the aggregator was upgraded"
    return None


def earlier_defaults(committee: Committee, roster: Collection[bytes]) -> dict[str, Any]:
    """Return the defaults of [round] that were looser in the releases up to 02f7519."""
    sites_hold_keys = any(member in roster for member in committee.members)
    return {"min_clients": committee.colluding * sites_hold_keys + 2, "allow_dominance": True}


def without_idle_limits(configuration: Configuration, version: int) -> Configuration:
    """Drop the limits that a federation file of up to version 4 has, but that had no effect.

    `secagg init` wrote both defaults into each file.
    """
    if version > 4:
        return configuration
    used = None if configuration.privacy else configuration.mode.limit_option
    idle: dict[str, Any] = {
        name: None
        for name, default in (("bound", 64), ("max_norm", 256))
        if name != used and getattr(configuration, name) == default
    }
    return replace(configuration, **idle)


def without_rule_sum(document: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a federation of sums, which files of up to version 5 had, as one with no model."""
    options, version = document.get("round"), document.get("version", 4)
    if not (isinstance(options, dict) and version in range(6)):
        return document
    if "".join(str(options.get("rule")).split()).lower() not in ("sum", "sum()"):
        return document
    for_sums = "rule", "bound", "max_norm", "bits", "kinds"
    top = {key: value for key, value in document.items() if key not in ("model", "rounds")}
    return top | {"round": {key: value for key, value in options.items() if key not in for_sums}}


def take_version_1_history(store: Store) -> tuple[dict[int, Any], list[bytes]] | None:
    """Upgrade an aggregator's store of version 1, and return its records and its one model.

    The caller must store both in the present format, in the same transaction.
    """
    if not ((model := store.get("model")) and store.upgrade()):
        return None
    store.put("model", [])
    store.put("model/round", [])
    return {n: {"metrics": {}} | json.loads(x) for n, x in store.by_part("records").items()}, model


def was_partial(site: Mapping[str, object]) -> bool:
    """Return whether a site sent part of an upload, by a record that has no key `partial`."""
    return site["reason"] == "its upload was incomplete"


def forget_protocol_1_key(identity: Identity, folder: Path) -> None:
    """Delete the last round's key and model from what was a listening key holder's state folder.

    That round can never release, and its key could decrypt any upload of it that survives.
    """
    for own in (folder, folder / identity.public.hex()[:8]):
        if (own / "state.sqlite").exists():
            # A store that is in use or is another identity's is not this key holder's old one.
            with suppress(StorageError), closing(Store(own, identity, patience=0)) as store:
                store.put(STATE, [])
                store.put("reference", [])


def with_key_holders(document: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Rewrite a federation file's `[key_holder]` section as one separate key holder.

    Also return whether the file had that section. Its address is dropped: key holders call out.
    """
    if (section := (document := dict(document)).pop("key_holder", None)) is None:
        return document, False
    if "key_holders" in document:
        raise UsageError(
            "the file has both key_holders and a [key_holder] section; delete that one"
        )
    if not isinstance(section, dict):
        raise UsageError("key_holder must be a section; to name the key holders, write key_holders")
    kept = {k: v for k, v in section.items() if k not in ("url", "certificate", "insecure")}
    return document | {"key_holders": [{"name": "[key_holder]"} | kept]}, True
