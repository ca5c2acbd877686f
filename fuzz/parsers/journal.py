"""What the roles read from their journals: a key holder's state, and the notes."""

from parsers.common import HEAD, SITES, named, target
from parsers.rounds import HOLDERS, LINEAR, PUBLICS, RANGED, SINGLE, Notes
from secagg._util.binary import Reader, blob
from secagg.protocol.messages.framing import flags
from secagg.roles import STATE, KeyHolderRole, SumMemory
from secagg.roles.holder_state import HolderState
from secagg.roles.journal import SealedJournal


@target(LINEAR.states[-1][:HEAD])
def key_holder_state(data):
    KeyHolderRole.resume(
        HOLDERS[0], Notes({STATE: data + LINEAR.states[-1][HEAD:]}), SumMemory(None)
    )
    assert data == LINEAR.states[-1][:HEAD]


def unsealed(state):
    public, secret = SealedJournal(HOLDERS[0], Notes({STATE: state})).load()
    return blob(secret.rest()) + public.rest()


@target(*map(unsealed, [*LINEAR.states[:2], SINGLE.states[1], RANGED.states[2]]))
def state_fields(data):
    """The input is the secret part as a blob, and then the public one. They are sealed afresh."""
    reader, sealed = Reader(data, "it"), SealedJournal(HOLDERS[0], journal := Notes())
    secret, public = bytes(reader.blob()), bytes(reader.rest())
    sealed.save(public, secret)
    assert HolderState.read(*sealed.load()).parts() == (public, secret)
    assert KeyHolderRole.resume(HOLDERS[0], journal, SumMemory(None)).phase


CLOSED = "open/closed"


@target(LINEAR.notes[CLOSED])
def closed_note(data):
    aggregator, journal = LINEAR.resumed({CLOSED: data})
    aggregator.close()
    record = LINEAR.round_id + flags(aggregator._exchange._senders, len(SITES))
    assert journal.read(CLOSED) == LINEAR.notes[CLOSED][:5] + record
    aggregator.request(PUBLICS[0])


def answers_target(name, played, number, size=None):
    """The aggregator notes the answers again once it has accepted them, which tests the encoder."""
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


answers_target("shares_note", SINGLE, 0)
answers_target("sum_note", LINEAR, 1, 160)
LINEAR.client(LINEAR.announcement, journal=(JOINED := Notes()))
[(LABEL, NOTE)] = JOINED.entries.items()


@target(NOTE)
def joined_note(data):
    LINEAR.client(LINEAR.announcement, journal=(journal := Notes({LABEL: data})))
    assert journal.read(LABEL) == NOTE
