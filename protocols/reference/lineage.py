"""Section 9: how a site comes to accept each model.

Its first model is model 0. It takes no step of a server optimiser, and follows no rollback, so it
takes such models on endorsements.
"""

import itertools
import json

from .endorsements import Claim, Witnesses, endorse
from .fields import blobs, identity, need
from .layout import reference_digest
from .models import context, read_model
from .parameters import announced
from .primitives import H
from .verifier import FALSE, verify


class Lineage:
    """`first` is the whole digest of the agreed first model, and `own` is as for `Witnesses`."""

    def __init__(self, connection, own, first):
        self.key, self.aggregator, self.call = connection.key, own["aggregator"], connection.call
        self.witnesses, self.first = Witnesses(identity(self.key), own), first
        self.held = self.layout = self.computed = None

    def messages(self, path):
        parts = (self.call("GET", f"/v1/models/{path}/{part}") for part in itertools.count())
        return list(itertools.takewhile(len, parts))

    def accept(self, number):
        """Return this model, which replaces the one that the site holds, and endorse it."""
        claim = (self.held and self.follow(number)) or self.download(number)
        self.call("POST", "/v1/endorsements", endorse(self.key, self.aggregator, claim))
        return self.held

    def follow(self, number):
        """Verify the round's release. Return None unless that gives the checkpoint's digests."""
        if not (messages := self.messages(f"{number}/release")):
            return None
        params = announced(messages[0], self.aggregator)
        need(params.label.startswith(b"round %d: " % number), "wrong-round", "§9")
        if params.reference != reference_digest(params.stored, self.held):
            return None
        self.computed = verify(params, messages[1:], self.held, self.witnesses)
        digest = reference_digest(params.stored, self.computed)
        kept = json.loads(self.call("GET", "/v1/head"))["kept"][str(number)]
        stated = [bytes.fromhex(kept[name]) for name in ("digest", "layout", "state")]
        if b"; " in params.label or stated != [digest, H(self.layout), H(b"")]:
            return None
        self.held = self.computed
        return Claim(self.first, number, digest, context(self.layout))

    def download(self, number):
        model, digest, layout = read_model(self.aggregator, number, self.messages(number))
        claim = Claim(self.first, number, digest, context(layout, self.messages(f"{number}/state")))
        if number:
            self.witnesses.check(claim, blobs(self.call("GET", f"/v1/endorsements/{number}")))
        else:
            need(H(digest + claim.context) == self.first, FALSE, "V11")
        self.held, self.layout = model, layout
        return claim
