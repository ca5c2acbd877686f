"""The states of the aggregator's service, and the events that lead from one to the next.

A `Phase` says how far the protocol has got in one round. A `State` says what the service does.
"""

from enum import Enum, auto


class State(Enum):
    PLANNING = auto()  # decides from the store, the federation file and the orders what is due
    IDLE = auto()  # the federation is paused or has finished
    ANNOUNCING = auto()  # waits for the key holders' offers
    OPENING = auto()  # replays whatever is stored of the announced round
    STATING = auto()  # waits for the sites' statements
    RANGING = auto()  # runs the exchanges from which the round's ranges follow
    COLLECTING = auto()  # waits for the sites' uploads, or for an evaluation's metrics
    DECRYPTING = auto()  # runs the exchanges with the key holders
    AVERAGING = auto()  # asks the key holders for the sums of the metrics
    RECORDING = auto()
    ROLLING_BACK = auto()
    RECOVERING = auto()  # pauses after a fault. The round is then replayed, as after a restart
    STOPPED = auto()


class Event(Enum):
    DONE = auto()  # the state has done its work
    PROPOSED = auto()  # a new round is due
    RESUMED = auto()  # the store holds an announced round
    WITHDRAWN = auto()  # the file or the orders have changed since the round was proposed
    REPLACED = auto()  # the next round is to take its place, as when more key holders have come
    UNSTATED = auto()  # the replayed round takes statements
    STATED = auto()  # it has closed those, and has no ranges yet
    CLOSED = auto()  # it has closed its uploads
    ROLLBACK = auto()  # the coordinator has ordered one
    FAILED = auto()  # the round cannot have a result
    FAULT = auto()  # the service has a problem that may pass, such as a full disk
    STOP = auto()


TRANSITIONS = {
    (State.PLANNING, Event.DONE): State.IDLE,
    (State.PLANNING, Event.PROPOSED): State.ANNOUNCING,
    (State.PLANNING, Event.RESUMED): State.OPENING,
    (State.PLANNING, Event.ROLLBACK): State.ROLLING_BACK,
    (State.PLANNING, Event.STOP): State.STOPPED,
    (State.IDLE, Event.DONE): State.PLANNING,
    (State.ANNOUNCING, Event.DONE): State.OPENING,
    (State.ANNOUNCING, Event.WITHDRAWN): State.PLANNING,
    (State.ANNOUNCING, Event.STOP): State.STOPPED,
    (State.OPENING, Event.DONE): State.COLLECTING,
    (State.OPENING, Event.UNSTATED): State.STATING,
    (State.OPENING, Event.STATED): State.RANGING,
    (State.OPENING, Event.CLOSED): State.DECRYPTING,
    (State.OPENING, Event.FAILED): State.RECORDING,
    (State.STATING, Event.DONE): State.RANGING,
    (State.STATING, Event.ROLLBACK): State.ROLLING_BACK,
    (State.STATING, Event.REPLACED): State.RECORDING,
    (State.STATING, Event.FAILED): State.RECORDING,
    (State.STATING, Event.STOP): State.STOPPED,
    (State.RANGING, Event.DONE): State.COLLECTING,
    (State.RANGING, Event.ROLLBACK): State.ROLLING_BACK,
    (State.RANGING, Event.REPLACED): State.RECORDING,
    (State.RANGING, Event.FAILED): State.RECORDING,
    (State.RANGING, Event.STOP): State.STOPPED,
    (State.COLLECTING, Event.DONE): State.DECRYPTING,
    (State.COLLECTING, Event.ROLLBACK): State.ROLLING_BACK,
    (State.COLLECTING, Event.REPLACED): State.RECORDING,
    (State.COLLECTING, Event.FAILED): State.RECORDING,
    (State.COLLECTING, Event.STOP): State.STOPPED,
    (State.DECRYPTING, Event.DONE): State.AVERAGING,
    (State.DECRYPTING, Event.ROLLBACK): State.ROLLING_BACK,
    (State.DECRYPTING, Event.FAILED): State.RECORDING,
    (State.DECRYPTING, Event.STOP): State.STOPPED,
    (State.AVERAGING, Event.DONE): State.RECORDING,
    (State.AVERAGING, Event.ROLLBACK): State.ROLLING_BACK,
    (State.AVERAGING, Event.STOP): State.STOPPED,
    (State.RECORDING, Event.DONE): State.PLANNING,
    (State.ROLLING_BACK, Event.DONE): State.PLANNING,
    (State.RECOVERING, Event.DONE): State.PLANNING,
} | {(state, Event.FAULT): State.RECOVERING for state in State if state is not State.STOPPED}
