"""Section 7: endorsements, and the witnesses on whose word a party takes a model."""

import struct
from collections import namedtuple

from .fields import identity, need
from .messages import is_signed

# What an endorsement says. All but the number are digests.
Claim = namedtuple("Claim", "first number model context")


def content(signer, claim):
    return b"SAVM\1" + signer + struct.pack("<32sQ32s32s", *claim)


def endorse(key, aggregator, claim):
    data = content(identity(key), claim)
    return data + key.sign(data + aggregator)


def endorses(data, aggregator, claim):
    """Return whether these bytes are a valid endorsement with this claim."""
    signer, signed = data[5:37], data[:-64]
    return signed == content(signer, claim) and is_signed(signer, data[-64:], signed + aggregator)


class Witnesses:
    """`own` is the configuration of the party `me`: `aggregator`, `known`, `c`, `min_clients`."""

    def __init__(self, me, own):
        self.me, self.aggregator, self.others = me, own["aggregator"], set(own["known"]) - {me}
        self.t = max(1, min(max(own["c"] + 1, 2), own["min_clients"], len(self.others)))

    def are_enough(self, signers):
        return self.me in signers or len(self.others & signers) >= self.t

    def check(self, claim, endorsements):
        signers = {data[5:37] for data in endorsements if endorses(data, self.aggregator, claim)}
        need(self.are_enough(signers), "false-result", "V11")
