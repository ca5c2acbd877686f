"""The memory and the disk that each party of a federation needs, as `secagg check` states them."""

import math
from typing import TypedDict

from secagg._util.pool import thread_count
from secagg.federation.file import Federation
from secagg.ring.params import N
from secagg.roles import Mode, Scheme
from secagg.roles.forecast import largest_upload
from secagg.segments import DEFAULT_SIZE
from secagg.weights import Layout
from secagg.weights.flat import byte_size

_INTERPRETER = 250_000_000  # Python, secagg's libraries and the compiled kernels
_THREAD = 25_000_000  # the segments and the temporary arrays that one thread works on
_BLOCK = 2**12  # a file takes whole blocks
_PAGES = 1.02  # what SQLite's pages add to a large item
_SLACK = 2**24  # the small files, and the room below which the health check reports a full disk
_ROUNDS = 1000  # whose records are counted, unless the file asks for more
_RECORD = 2**10  # what a record takes for each party, besides the round's layout
_OPEN = 2**19  # what the open round stores for each party: metrics, or answers to a linear round
_WIDTH = 24  # the fewest bits that a value has in the largest upload
_PARTIES = {
    "aggregator": "The aggregator",
    "site": "A site, besides its own model and its training,",
    "key_holder": "A key holder that is no site",
    "reader": "`secagg fetch` or `verify`",
}


class Needs(TypedDict):
    memory: int
    disk: int  # for its state, and not for any output file


def figures(federation: Federation, scheme: Scheme, first: Layout) -> dict[str, Needs]:
    """Return the bytes that each party needs, with as many threads as this machine has cores.

    `first` is the layout of the first model's file. The disk is enough for any updates.
    """
    layout, threads = scheme.parameters.result_layout, thread_count(None)
    sites, holders = len(federation.sites), len(federation.holders)
    model, rounds = byte_size(layout), max(federation.rounds or 0, _ROUNDS)
    moments = federation.optimiser.moments if federation.optimiser else 0
    names = 2 * len(layout.to_bytes()) + _RECORD * (sites + holders)
    idle = _INTERPRETER + _THREAD * threads + 50 * names

    # Every client's keys, which a key holder stores. A robust round also computes with them.
    keys = sites * scheme.secrets.polynomials * scheme.secrets.primes * 4 * N
    measured = keys + 2**21 if scheme.parameters.mode is Mode.ROBUST else 0
    holder = Needs(
        memory=idle + 4 * keys + 4 * measured,
        disk=_SLACK + 3 * (keys + measured + names) + rounds * (6 * _BLOCK + 100 * sites),
    )

    # An optimiser needs the reference beside the result, and a first model may have to be widened.
    beside = (moments + 1) * model if moments else 0
    widened = byte_size(first) if byte_size(first) != model else 0
    arriving = 4 * DEFAULT_SIZE * sites
    memory = idle + model + max(beside, widened) + arriving + (4 + 3 * threads) * measured
    # The next model is stored before the oldest is dropped, and while the uploads are still there.
    messages = largest_upload(scheme, federation.committee)
    # A release has a sum, which is wider than an upload by its carries, and the sites' hashes.
    carries = (sites - 1).bit_length() / (scheme.parameters.bits or _WIDTH)
    release = sum(messages) * (1 + carries) + sites * 2 * (8 * scheme.secrets.hash_words + _RECORD)
    each = (1 + moments) * model + release + names + 2**17
    kept = (max(federation.keep_models, 1) + 2) * each * _PAGES + release
    uploads = sites * sum(size + _BLOCK for size in messages)
    answers = 2 * (_OPEN * (sites + holders) + 2 * holders * measured)  # SQLite's journal has them
    disk = _SLACK + math.ceil(kept) + uploads + answers + 2 * rounds * names
    stored = 2 * ((1 + moments) * model + names)  # the commands keep their last model
    needs = {
        "aggregator": Needs(memory=memory, disk=disk),
        "site": Needs(memory=holder["memory"] + model + beside, disk=holder["disk"] + stored),
        "key_holder": holder,
        "reader": Needs(memory=idle + model + beside, disk=_SLACK + stored),
    }
    if set(federation.committee.members) <= set(federation.roster):
        del needs["key_holder"]
    return needs


def _megabytes(size: int) -> str:
    return f"{math.ceil(size / 1e6):,} MB"


def in_words(federation: Federation, needs: dict[str, Needs]) -> list[str]:
    lines = [
        f"{_PARTIES[party]} needs {_megabytes(each['memory'])} of memory and "
        f"{_megabytes(each['disk'])} of disk."
        for party, each in needs.items()
    ]
    kept = federation.keep_models
    return [*lines, f"The aggregator's disk has room for keep_models = {kept} past models."]
