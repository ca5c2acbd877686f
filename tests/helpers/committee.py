"""A round among the drivers' roles, and the means to send what an honest party never would."""

from functools import partial

import numpy as np
from support import AGGREGATORS_ONLY, MemoryJournal, P, Parties, integers, linear_hash, residues

import secagg
from secagg import roles
from secagg._util.binary import raw
from secagg.encoding.changes import Changes
from secagg.protocol.messages import answers, shares
from secagg.protocol.messages.framing import UPLOAD_FIELDS, SignedBody, VerifiedBody, flags
from secagg.protocol.messages.requests import ENTRY, Listing, ShareRequest, SumRequest
from secagg.protocol.schemes import keycheck
from secagg.ring import ntt, packing, samplers, shamir
from secagg.ring.params import N
from secagg.rules.base import as_rule
from secagg.wire.envelope import Message, Subject, signed
from secagg.wire.sealing import SealingKey, apply_seal

ROBUST = {"rule": secagg.rules.GeometricMedian(), "max_norm": 8.0}
NOT_CONFIGURATION = "colluding", "reference", "label", "plan", "threads", *AGGREGATORS_ONLY


class Committee(Parties):
    """A round whose servers are an `AggregatorRole` and `KeyHolderRole`s, each with a journal.

    `client` returns a public `Client`. For a client with a journal, a ledger or metrics, use
    `client_role`.
    """

    def __init__(self, model, n=3, k=4, **options):
        self.journal, self.journals = MemoryJournal(), [MemoryJournal() for _ in range(k)]
        super().__init__(model, n, k, **options)
        self.sealing = self.aggregator._sealing

    @property
    def stage(self):
        """The statements until the round has its ranges, and then the uploads."""
        return self.aggregator._stages[-1]

    @property
    def opening(self):
        return self.stage.intake.opening

    @property
    def scheme(self):
        return self.stage.scheme

    @property
    def committee(self):
        return roles.Committee.of(self.publics, self.options.get("colluding"))

    @property
    def configuration(self):
        given = {key: value for key, value in self.options.items() if key not in NOT_CONFIGURATION}
        given["rule"] = as_rule(given.get("rule"))
        given["degrees"] = roles.as_degrees(given.get("degrees"))
        return roles.Configuration.for_committee(self.committee, self.roster, **given)

    def _options(self, *names):
        return {name: self.options[name] for name in names if name in self.options}

    def proposed(self):
        configuration, layout = self.configuration, secagg.Weights(self.model).layout
        reference = self.options.get("reference")
        scheme = roles.scheme_for(configuration, layout, len(self.roster), reference)
        own = self._options("label", "plan", "threads", *AGGREGATORS_ONLY)
        parties = self.committee, self.roster
        return roles.AggregatorRole(
            self.server, configuration, scheme, *parties, journal=self.journal, **own
        )

    def holder(self, h, proposal=None, **options):
        """Return key holder `h`. Without a proposal, it resumes from its journal."""
        identity = self.holder_ids[h]
        memory = roles.SumMemory.of(identity, None)
        if proposal is None:
            return roles.KeyHolderRole.resume(identity, self.journals[h], memory)
        own = self._holders_options() | {"journal": self.journals[h]} | options
        committee = roles.Committee.of(own.pop("key_holders"), own.pop("colluding", None))
        rest = {key: own.pop(key) for key in ("journal", "lifetime", "threads") if key in own}
        agreed = roles.HolderConfiguration(committee=committee, **own)
        return roles.KeyHolderRole.accept(identity, proposal, agreed, memory, **rest)

    def client_role(self, index, **options):
        announcement = roles.Announcement.verified(self.aggregator.announcement, self.server.public)
        own = self._options("reference", "label", "plan", "threads") | options
        return roles.ClientRole(
            self.members[index], announcement, self.configuration, self.committee, **own
        )

    def restart_holders(self):
        self.holders = [self.holder(h) for h in range(len(self.holders))]

    def restart_aggregator(self, announcement=None):
        """Replay the journal as a driver does, up to the last segment that is in it."""
        announcement, segments = announcement or self.aggregator.announcement, self.journal.segments
        self.aggregator, self.journal.segments = self.proposed(), []
        self.aggregator.reopen(announcement)
        self.deliver(segment for receipt, segment in segments if receipt.is_statement)
        if self.aggregator.phase == "stating" and self.aggregator.has_closed:
            self.aggregator.close()
        self.deliver(segment for receipt, segment in segments if not receipt.is_statement)

    def stored(self, client, segment):
        """Return a segment as the aggregator keeps it, unsealed."""
        return self.stage.intake.stored([client], segment)[0]

    def bundle(self, client):
        """Return the fields of a client's share bundle."""
        stored = self.stored(client, len(self.scheme.blocks))
        return shares.ShareBundle.of(self.opening).split(raw(stored))

    def key(self, client):
        """Return a client's key as [polynomial, prime, N]. It takes c + 1 key holders to know."""
        holders = range(self.opening.colluding + 1)
        known = {h: self.holders[h]._share(client, h)[0] for h in holders}
        return shamir.interpolated(known, shamir.SECRET)

    def public(self, block):
        """Return a block's public polynomials as [ciphertext, rank, prime, N]."""
        secrets, a = self.scheme.secrets, self.scheme.public(self.opening.round_id, block)
        return secrets.split(a.take(block.count * secrets.rank)[..., :N])

    def masks(self, keys, block):
        """Return a·s, without the package's kernels."""
        key = self.scheme.secrets.split(keys)[self.scheme.key_of(block)]
        return (self.public(block) * key.astype(np.int64)).sum(axis=1)

    def phases(self, client, block):
        """Return a robust upload's b - a·s in Python's integers."""
        b = np.empty((block.count, 3, N), np.uint32)
        packing.unpack_into(self.stored(client, block.index), b)
        phases = (b - self.masks(self.key(client), block)) % P
        return integers(ntt.inverse(phases.astype(np.uint32))).ravel()

    def deal(self):
        """Return fresh keys, and each key holder's share of them."""
        return shares.deal(self.scheme.secrets, len(self.opening.offers), self.opening.colluding)

    def encrypted(self, keys, *groups):
        """Yield a robust round's segments for integers of any size, with one block a group."""
        for block, numbers in zip(self.scheme.blocks, groups, strict=True):
            phases = ntt.forward(residues([*numbers, *[0] * (block.count * N - len(numbers))]))
            b = phases + self.masks(keys, block)
            yield raw(packing.pack((b % P).astype(np.uint32)))

    def honest(self, keys, update, degree=1):
        """Yield the segments of an update under these keys."""
        scheme, flat = self.scheme, secagg.Weights(update)._flat()
        checked = scheme.encoding.check(Changes(flat, scheme.encoding.reference))
        key_of = scheme.keys(keys, "native")
        for block in scheme.blocks:
            words, _ = scheme.encrypt(key_of(block), self.opening.round_id, checked, block, degree)
            yield raw(words)

    def key_check(self, dealt):
        """Return a linear upload's key check, under the key that these shares stand for."""
        shape = self.scheme.secrets.polynomials, self.scheme.secrets.primes
        seeds = dealt[: self.opening.colluding + 1]
        known = {h: samplers.uniform(seed[:32], *shape) for h, seed in enumerate(seeds)}
        keys = shamir.interpolated(known, shamir.SECRET)
        return self.scheme.key_check(keys, self.opening.round_id)[0]

    def hashed(self, contents, key_check):
        """Return an upload's hash, without the package's kernels. It skips a misshapen segment."""
        scheme, round_id = self.scheme, self.opening.round_id
        total = np.zeros(scheme.secrets.hash_shape, np.int64)
        if form := scheme.secrets.key_check:
            total += linear_hash(keycheck.public(form, round_id), key_check, form.width)
        for block, content in zip(scheme.blocks, contents, strict=False):
            if len(content) != 8 * block.count * scheme.words(block):
                continue
            if form:
                own = linear_hash(
                    scheme.public(round_id, block), content, scheme.format(block).width
                )
                total[0, 0, : len(own)] += own
                continue
            b = np.empty((block.count, 3, N), np.uint32)
            packing.unpack_into(np.frombuffer(content, np.uint64), b)
            g = scheme.last_row(round_id, block).take(block.count)[:, None, :, :N]
            rows = np.concatenate([self.public(block), g], axis=1)
            total[block.group] += (rows[..., ::-1] * b[:, None].astype(np.int64) % P).sum(axis=0)
        return (total % P[: total.shape[-2]]).astype(np.uint32)

    def bundled(self, client, dealt, degree=1, attempt=0, contents=(), key_check=None):
        """Return the share bundle that `forged` would send with these shares and segments."""
        sealing, fields = SealingKey(bytes([client + 1]) * 32), UPLOAD_FIELDS.pack(degree, attempt)
        key_check = self.key_check(dealt) if key_check is None else key_check
        sender = self.members[client], self.opening, sealing, fields
        return shares.bundled(*sender, dealt, key_check, self.hashed(contents, key_check))

    def forged(self, client, contents, dealt, degree=1, attempt=0, bundle=None):
        """Return an upload of any segments and shares, correctly encrypted, sealed and signed."""
        member, round_id = self.members[client], self.opening.round_id
        sealing, fields = SealingKey(bytes([client + 1]) * 32), UPLOAD_FIELDS.pack(degree, attempt)
        contents = list(contents)
        bundle = bundle or self.bundled(client, dealt, degree, attempt, contents)
        seal = sealing.agree(self.sealing.public, round_id, member.public, b"secagg upload 2")
        sign = partial(signed, member, Subject.UPLOAD, round_id, series=sealing.public)
        return [
            sign(raw(apply_seal(seal, index, content)), fields, index=index)
            for index, content in enumerate([*contents, bundle])
        ]

    def send_integers(self, client, *groups):
        """Upload integers of any size to a robust round, with sound shares."""
        keys, dealt = self.deal()
        self.deliver(self.forged(client, self.encrypted(keys, *groups), dealt))
        return self

    def request(self, subject, *chunks):
        """Return a request with any content, from the real aggregator."""
        return SignedBody.of(self.server, subject, self.opening.round_id, *chunks)

    def hand(self, h, items):
        """Give a key holder any commitments and shares, and return the clients that it accepts."""
        request = self.request(Subject.SHARES, *ShareRequest.chunks(self.opening, h, items))
        answer = self.holders[h].answer(request.messages)
        body = VerifiedBody.of(answer, self.publics[h], None, Subject.ANSWER).body
        return [client for client, flag in enumerate(bytes(body[: len(self.roster)])) if flag]

    def listing(self, clients):
        digests = {
            c: Message.parse(self.bundle(c).commitment, Subject.COMMITMENT).digest for c in clients
        }
        return Listing.of(digests, clients)

    def sum_request(self, panel, clients, entries=(), earlier=()):
        """`entries` are a robust round's (row, weight) for each client."""
        sums = SumRequest(self.listing(clients), np.array(list(entries), ENTRY), frozenset(earlier))
        body = sums.to_bytes(self.opening.proposal.parameters)
        return self.request(Subject.SUM, flags(panel, len(self.publics)), body)

    def heard(self, h, request, rows=1):
        """Return what the aggregator sees of one key holder's answer."""
        answer = self.holders[h].answer(request.messages)
        reader = VerifiedBody.of(answer, self.publics[h], None, Subject.ANSWER).reader()
        return answers.unsealed_answer(reader, rows, self.sealing, self.opening, h, request.digest)
