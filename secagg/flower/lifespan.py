"""Keeps the exceptions of `@app.lifespan` on the node.

Flower runs that function outside the mods, and sends the text of its exception to the server. It
offers no hook there, so importing `secagg.flower` wraps `ClientApp.__call__`. The wrapper does
nothing on a node that has no `secagg-identity`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from logging import ERROR

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.common import log

from secagg.flower.config import NodeConfig

Handler = Callable[[Message, Context], Message]
_replies = ContextVar[list[Message]]("replies")  # what the mod has returned during this call


def kept(reply: Message) -> Message:
    """Remember the mod's reply, so that it is sent even if the lifespan's exit raises."""
    _replies.get([]).append(reply)
    return reply


def guard(mod: Callable[[Message, Context, Handler], Message]) -> None:
    """Have `mod` answer for an app that raises, as it would for a handler that raises.

    A private node then sends noise as ever, so the server does not even learn of the failure.
    """
    unguarded = ClientApp.__call__

    @wraps(unguarded)
    def call(app: ClientApp, message: Message, context: Context) -> Message:
        if NodeConfig(context).get("identity") is None:
            return unguarded(app, message, context)
        token = _replies.set(replies := list[Message]())
        try:
            return unguarded(app, message, context)
        except Exception:
            log(ERROR, "secagg: the ClientApp has failed outside its handler", exc_info=True)
        finally:
            _replies.reset(token)
        return replies[-1] if replies else mod(message, context, _failed)

    ClientApp.__call__ = call  # type: ignore[assignment, method-assign]


def _failed(message: Message, context: Context) -> Message:
    raise RuntimeError("the ClientApp has failed before its handler")
