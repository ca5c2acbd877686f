"""How anyone verifies a round's result from its release, and computes it (spec §7).

Each client has signed a hash of its ciphertexts. The hash is linear, so the released sum must hash
to the sum of those. Nothing here trusts the aggregator or a key holder.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from secagg._util.binary import Bytes, Reader, raw
from secagg._util.pool import mapped
from secagg.encoding.base import Block
from secagg.errors import MessageError
from secagg.protocol import cohort
from secagg.protocol.messages.announcement import STATEMENTS, Announcement, Opening
from secagg.protocol.messages.framing import read_flags
from secagg.protocol.messages.ranges import opening_under, verified_ranges
from secagg.protocol.messages.release import ReleaseReader
from secagg.protocol.messages.shares import ShareBundle, ShareCommitment, hash_digest
from secagg.protocol.ranges import Ranges
from secagg.protocol.schemes import scheme_of
from secagg.protocol.schemes.base import Decrypted
from secagg.protocol.schemes.robust import RobustScheme
from secagg.protocol.schemes.rounded import BadSumError, RoundedScheme, Total
from secagg.protocol.schemes.statements import StatementScheme
from secagg.protocol.sizes import CHECK_CIPHERTEXTS, has_statements, stated_tensors
from secagg.protocol.weighing import Weighing
from secagg.ring import packing
from secagg.ring.arithmetic import reduced_sum
from secagg.ring.params import Floats, Residues, Whole, Words
from secagg.rules.base import MAX_TOTAL
from secagg.weights.flat import Flat
from secagg.wire.envelope import Message, Subject


def false_result(reason: str, what: str = "the result", *remedies: str) -> MessageError:
    return MessageError(
        "false-result",
        f"{what} does not verify: {reason}",
        remedies=["tell the coordinator and the other sites", *remedies],
    )


def read_hash(packed: Bytes, shape: tuple[int, ...]) -> Residues:
    rows, primes = math.prod(shape[:-2]), shape[-2]
    return packing.read_any(Reader(packed, "a hash"), rows, primes).reshape(shape)


class _Signed(NamedTuple):
    """What the listed clients have signed."""

    degrees: Floats  # by client index, with 0 for one that is not listed
    hashed: Residues  # the weighted sum of their hashes


def _given(words: Words) -> Words:
    return words


class Verification:
    """One reading of a release. With `in_place`, the result overwrites the reference.

    `vouch` gets the identities of each sum's clients before the sum is read, and raises unless the
    caller takes their word that the round is the agreed one.
    """

    def __init__(
        self,
        announcement: Announcement,
        release: Iterable[Bytes],
        reference: Flat | None,
        vouch: Callable[[list[bytes]], None],
        engine: str,
        threads: int,
        in_place: bool,
    ) -> None:
        self._safeguards = announcement.proposal.require_safeguards()
        self._announcement, self._parameters = announcement, announcement.parameters
        self._reader, self._reference = ReleaseReader(release, announcement), reference
        self._vouch, self._engine = vouch, engine
        self._threads, self._in_place = threads, in_place

    def result(self) -> Decrypted:
        """Return the result, or raise `MessageError`. A reference `in_place` is then spoiled."""
        parameters, opening, ranges = self._parameters, self._announcement.opening, None
        allowed = np.ones(parameters.clients)  # in each sum, a positive number for who may be in it
        if has_statements(parameters):
            ranges = verified_ranges(self._reader.head, self._announcement)
            allowed = self._stated(ranges)
            opening = opening_under(ranges, opening)
        else:
            Reader(self._reader.head, "the release message").end()
        scheme = scheme_of(parameters, self._reference, ranges=ranges)
        clients = self._listing(allowed)
        if isinstance(scheme, RoundedScheme):
            signed = self._signed(opening, clients)
            if ranges and (signed.degrees != allowed)[clients].any():  # [V7]
                raise false_result("a client has uploaded another sample count than it stated")
            result = self._linear(scheme, opening, signed)
        elif parameters.reducer.name == "single":
            assert isinstance(scheme, RobustScheme)
            result = self._weighted(scheme, opening, clients)
        else:
            result = self._coordinate_wise(opening, clients)
        self._reader.end()
        assert isinstance(result, Decrypted)
        return result

    def _stated(self, ranges: Ranges) -> Floats:
        """Return the sample count of each client that the ranges count, and 0 for the others.

        Ranges that are too wide would bury the result in noise, so linear ones are derived again.
        """
        parameters, counted = self._parameters, np.zeros(self._parameters.clients)
        counted[list(ranges.clients)] = 1
        if not stated_tensors(parameters):
            return counted
        opening = self._announcement.opening.at(STATEMENTS)
        signed = self._signed(opening, self._listing(counted))
        scheme = StatementScheme(scheme_of(parameters, self._reference))
        if self._linear(scheme, opening, signed) != ranges:  # [V7]
            raise false_result("its ranges do not follow from the clients' statements")
        return signed.degrees

    def _listing(self, allowed: Floats) -> list[int]:
        count, roster = self._parameters.clients, self._announcement.proposal.roster
        clients = read_flags(self._reader.fields(count), count)
        if len(clients) < self._parameters.min_clients or not allowed[clients].all():  # [V2]
            raise false_result("it lists too few clients, or one that its ranges do not count")
        self._vouch([roster[client] for client in clients])
        return clients

    def _commitment(self, opening: Opening, client: int) -> ShareCommitment:
        data = self._reader.fields(ShareBundle.of(opening).commitment_bytes).rest()
        try:
            message = Message.parse(data, Subject.COMMITMENT)
            commitment = ShareCommitment.verified(message, opening)
            is_own = message.sender == opening.proposal.roster[client]
            if is_own and self._parameters.allows(client, commitment.degree):  # [V3]
                return commitment
        except MessageError:
            pass
        raise false_result(f"client {client} is listed, and has signed no upload to this round")

    def _signed(
        self, opening: Opening, clients: list[int], weights: Whole | None = None
    ) -> _Signed:
        """Read the clients' commitments and hashes. Any `weights` are [key, listed client]."""
        secrets, degrees = opening.proposal.secrets, np.zeros(self._parameters.clients)
        total = np.zeros(secrets.hash_shape, np.uint64)
        for place, client in enumerate(clients):
            commitment = self._commitment(opening, client)
            packed = self._reader.fields(8 * secrets.hash_words).rest()
            if hash_digest(packed) != commitment.hashed:  # [V3]
                raise false_result(f"the hash of client {client} is not the one that it signed")
            degrees[client], hashed = commitment.degree, read_hash(packed, secrets.hash_shape)
            if weights is None:
                total += hashed
            else:
                total += hashed * weights[:, place, None, None, None].astype(np.uint64)
        return _Signed(degrees, reduced_sum(total))

    def _linear(
        self, scheme: RoundedScheme, opening: Opening, signed: _Signed
    ) -> Decrypted | Ranges:
        parameters, reader = self._parameters, self._reader
        counts = [int(degree) for degree in signed.degrees if degree]
        least = parameters.quorum, self._safeguards.allow_dominance
        if not cohort.hides(counts, *least):  # [V4]
            raise false_result("its clients are no cohort")
        key = reader.polynomials(1, scheme.secrets.primes)
        check = reader.words(CHECK_CIPHERTEXTS * scheme.check_format.sum_words)
        sizes = (piece.count * scheme.format(piece).sum_words for piece in scheme.all_pieces)
        sums = (partial(_given, reader.words(size)) for size in sizes)
        total = Total(opening.round_id, signed.degrees, key, check, sums)
        try:
            scheme.require_precise(signed.degrees)
            result, hashed = scheme.opened(total, self._engine, self._threads, self._in_place)
        except BadSumError as error:  # [V5]
            raise false_result(f"its sum {error.what}") from None
        _require_equal(hashed, signed.hashed)
        return result

    def _weighing(self, clients: int) -> Weighing:
        weighing = self._reader.weighing(clients)
        is_even = cohort.is_even(weighing.weights.tolist(), self._parameters.min_clients)
        if not (is_even and 0 < weighing.coefficients.sum() <= MAX_TOTAL * 1.001):  # [V8]
            raise false_result("no rule can have chosen its weights")
        return weighing

    def _weighted(self, scheme: RobustScheme, opening: Opening, clients: list[int]) -> Decrypted:
        secrets, reader = scheme.secrets, self._reader
        weighings = [self._weighing(len(clients)) for _ in range(secrets.keys)]
        signed = self._signed(opening, clients, np.array([each.weights for each in weighings]))
        key_of = scheme.keys(reader.polynomials(secrets.polynomials, 3), self._engine)
        result = scheme.encoding.assembly(self._parameters.result_layout, self._in_place)
        hashed = np.zeros(secrets.hash_shape, np.uint64)

        def work(item: tuple[Block, Whole]) -> tuple[int, Words]:
            block, sums = item
            scheme.store_sum(result, block, sums, weighings[block.group])
            return block.group, scheme.hash_of(key_of(block), opening.round_id, block, sums)

        items = ((block, reader.phases(block.count)) for block in scheme.blocks)
        for group, own in mapped(work, items, scheme.useful_threads(self._threads)):
            hashed[group] += own
        _require_equal(reduced_sum(hashed), signed.hashed)
        return Decrypted(result.values, scheme.encoding.error_bound(result))

    def _coordinate_wise(self, opening: Opening, clients: list[int]) -> Decrypted:
        """Take the aggregator's word for the values. To check them would show each bucket's sum.

        The clients' signatures still show that they have agreed to such a rule.
        """
        for client in clients:
            self._commitment(opening, client)
        layout, reference = self._parameters.result_layout, self._reference
        values = reference.recycled(layout) if reference and self._in_place else Flat(layout)
        self._reader.into(raw(values.buffer))
        return Decrypted(values, math.nan)


def _require_equal(hashed: Residues, signed: Residues) -> None:
    if not np.array_equal(hashed, signed):  # [V6]
        raise false_result("its sum is not the sum of the uploads that its clients have signed")
