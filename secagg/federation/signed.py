"""The federation file as the aggregator hands it out, and as a party makes it its own."""

from secagg.errors import MessageError, UsageError
from secagg.federation.editing import Editor, value_in
from secagg.federation.file import Federation
from secagg.federation.keys import ADDRESS
from secagg.federation.tomltext import parse
from secagg.wire.identity import Identity, is_signed, sign

NONCE_BYTES = 16  # the caller chooses them, so that no proxy can answer with an earlier file
_HEAD, _SIGNATURE = b"SAFF\1", 64


def signed_file(aggregator: Identity, nonce: bytes, text: bytes) -> bytes:
    return _HEAD + sign(aggregator, _HEAD + nonce + text) + text


def verified_file(own: Federation, nonce: bytes, message: bytes) -> Federation:
    """Return the coordinator's file, if the aggregator that `own` names has signed it."""
    aggregator, body = own.aggregator.identity, message.removeprefix(_HEAD)
    signature, text = body[:_SIGNATURE], body[_SIGNATURE:]
    if not is_signed(aggregator, signature.ljust(_SIGNATURE), _HEAD + nonce + text):
        cause = "the aggregator that your federation file names has not signed the new one"
        raise MessageError("signature", f"{cause}; check any proxy, and ask the coordinator")
    try:
        theirs = own.with_text(text)
    except UsageError as error:  # its message may quote the file, so `!r` escapes that
        raise UsageError(f"the coordinator's file cannot be used here: {error.cause!r}") from None
    if theirs.aggregator.identity != aggregator:
        raise MessageError("policy", "the coordinator's file names another aggregator; ask why")
    return theirs


def localised(theirs: Federation, own: Federation, party: bytes) -> Federation:
    """Return the coordinator's file with what only this party decides taken from its `own` copy."""
    editor = Editor(theirs)
    editor.copy(own, *ADDRESS)
    if own.configuration.engine != theirs.configuration.engine:
        editor.copy(own, ("round", "engine"))
    if own.model:
        editor.copy(own, ("model",))
    if theirs.budget and (site := theirs.site_of(party)):
        # No fingerprint covers a site's own budget, so the coordinator cannot raise it.
        budget = None
        if party in own.roster:
            budget = value_in(parse(own.text), ("sites", own.roster.index(party), "budget"))
        if not site.budget or site.budget > (budget or theirs.budget):
            editor.set(("sites", theirs.roster.index(party), "budget"), budget)
    if (result := editor.result()).fingerprint != theirs.fingerprint:
        raise UsageError("cannot keep your own settings in the new file; copy it by hand")
    return result
