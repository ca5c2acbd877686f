"""What protocol 2's roles read from their journals: a key holder's state, and the notes."""

from parsers.common import HEAD, SITES, named, target
from parsers.v2_rounds import HOLDERS, PLAIN, PUBLICS, SINGLE, Notes, key_holder
from secagg._util.binary import Reader, blob
from secagg.protocol.journal import STATE, Vault
from secagg.protocol.messages.requests import flags
from secagg.roles.holder_state import State


@target(PLAIN.states[-1][:HEAD])
def v2_key_holder_state(data):
    key_holder(0, None, Notes({STATE: data + PLAIN.states[-1][HEAD:]}))
    assert data == PLAIN.states[-1][:HEAD]


def unsealed(state):
    saved = Vault(HOLDERS[0], Notes({STATE: state})).load()
    return blob(saved.secret.rest()) + saved.public.rest()


@target(*map(unsealed, PLAIN.states[:2]))
def v2_state_fields(data):
    """The secret part as a blob, then the public one. They are sealed afresh."""
    reader, vault = Reader(data, "it"), Vault(HOLDERS[0], journal := Notes())
    secret, public = bytes(reader.blob()), bytes(reader.rest())
    vault.save(PLAIN.proposal, lambda: ([public], secret))
    parts, again = State.read(vault.load(), PLAIN.opened.proposal).parts()
    assert (b"".join(parts), again) == (public, secret)
    assert key_holder(0, None, journal).phase


CLOSED = "open/closed"


@target(PLAIN.notes[CLOSED])
def v2_closed_note(data):
    aggregator, journal = PLAIN.resumed({CLOSED: data})
    aggregator.close()
    record = PLAIN.round_id + flags(aggregator._exchange._senders, len(SITES))
    assert journal.read(CLOSED) == PLAIN.notes[CLOSED][:5] + record
    aggregator.request(PUBLICS[0])


def answers_target(name, played, number, size=None):
    """Answers that are accepted are noted again, which is the encoder."""
    note = f"open/answers/{number}"
    earlier = [CLOSED, *(f"open/answers/{each}" for each in range(number))]
    seed = played.notes[note][:size]

    @named(name, seed)
    def parse(data):
        data += played.notes[note][len(seed) :]
        notes = {each: played.notes[each] for each in earlier}
        aggregator, journal = played.resumed(notes | {note: data})
        aggregator.close()
        assert journal.read(note) == data


answers_target("v2_shares_note", SINGLE, 0)
answers_target("v2_sum_note", PLAIN, 1, 160)
PLAIN.client(PLAIN.announcement, journal=(JOINED := Notes()))
[(LABEL, NOTE)] = JOINED.entries.items()


@target(NOTE)
def v2_joined_note(data):
    PLAIN.client(PLAIN.announcement, journal=(journal := Notes({LABEL: data})))
    assert journal.read(LABEL) == NOTE
