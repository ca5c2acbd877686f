"""Encrypt a flat buffer under a cipher, and decrypt it again."""

from typing import Any

import numpy as np

from secagg.ckks.cipher import Cipher
from secagg.ckks.stock import TenSEALCipher
from secagg.ckks.vector import Encrypted
from secagg.errors import MismatchError, RangeError, UsageError
from secagg.weights import labels
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout
from secagg.weights.ranges import Range

AnyCipher = Cipher | TenSEALCipher


def checked(cipher: object) -> AnyCipher:
    if not isinstance(cipher, AnyCipher):
        raise UsageError(
            f"expected a secagg.Cipher, not {type(cipher).__name__}; wrap a TenSEAL context in "
            "secagg.TenSEALCipher"
        )
    return cipher


def require_key(vector: Encrypted, key_id: bytes) -> None:
    if vector.key_id != key_id:
        raise MismatchError(
            f"the keys differ ({vector.key_id.hex()[:8]} and {key_id.hex()[:8]}); "
            "use one cipher throughout"
        )


def encrypt(flat: Flat, cipher: AnyCipher) -> Encrypted:
    layout, remedies = flat.layout, ["make the cipher with a larger bound="]
    narrow, wide = flat.gather(layout.parameters), flat.gather(layout.buffers)
    Range(layout, checked(cipher).bound, "bound", remedies).require(narrow, layout.parameters)
    Range(layout, cipher._wide_bound, "bound", remedies).require(wide, layout.buffers)
    return cipher._encrypt(narrow, wide)


def addend(flat: Flat, layout: Layout, vector: Encrypted) -> Encrypted:
    """Encrypt plaintext values so that they can be added to `vector`.

    They need fresh randomness, or anyone who sees `vector` and the sum could recover them.
    """
    if vector.cipher is None:
        raise MismatchError(
            "one operand is plaintext, and the encrypted one was read without its public key; pass "
            "cipher= when you read its payload, or encrypt the plaintext one first"
        )
    flat = flat.aligned(layout, "the plaintext operand")
    flat.conform(layout, "the plaintext operand", "dtype")
    like = Flat(layout, flat.working)
    for tensor, values in like:
        values[:] = flat[tensor.name]
    return encrypt(like, vector.cipher)


def require_addable(ours: Layout, theirs: Layout) -> None:
    """Raise unless two encrypted operands are laid out alike, as they cannot be reordered."""
    renamed = theirs.named_like(ours)
    ours.require(renamed, "the other operand", "dtype", "kind", "owner")
    before = dict(zip(renamed, theirs.values(), strict=True))
    if [before[tensor.name].owner for tensor in ours.stored] != [t.name for t in theirs.stored]:
        raise MismatchError(
            "the operands' names differ by wrappers that put their tensors in another order; "
            "give them the same names before you encrypt"
        )
    for name, tensor in ours.items():
        if not labels.are_alike(renamed[name].labels, tensor.labels):
            raise labels.refusal(name, "that differ, and ciphertexts cannot be reordered")


def decrypt(vector: Any, layout: Layout, cipher: AnyCipher) -> Flat:
    require_key(vector, checked(cipher).key_id)
    spans = layout.parameters, layout.buffers
    *decrypted, noise = cipher._decrypt(vector, *(span.size for span in spans))
    flat = Flat(layout, working=True)
    flat.noise = {tensor.name: noise for tensor in layout.parameters.tensors}
    for span, values in zip(spans, decrypted, strict=True):
        for tensor, _, place in span.pieces(0, span.size):
            piece = values[place]
            if tensor.kind is Kind.RUNNING_VAR:
                # Clamp only within the noise, since a difference of variances may be negative.
                piece[(piece < 0) & (piece >= -noise)] = 0
            with np.errstate(over="ignore"):
                flat[tensor.name][:] = piece
    try:
        return flat.settled()
    except RangeError:
        return flat  # the sum may yet be divided, so raise only when the tensor is read
