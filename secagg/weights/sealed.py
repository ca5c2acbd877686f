"""From a flat buffer to an encrypted vector and back."""

from typing import Any

import numpy as np

from secagg.ckks.cipher import Cipher
from secagg.ckks.stock import TenSEALCipher
from secagg.ckks.vector import Encrypted
from secagg.errors import MismatchError, RangeError, UsageError
from secagg.weights.flat import Flat, Range
from secagg.weights.layout import Kind, Layout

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
    Range(checked(cipher).bound, "bound", remedies).require(narrow, layout.parameters)
    Range(cipher._wide_bound, "bound", remedies).require(wide, layout.buffers)
    return cipher._encrypt(narrow, wide)


def decrypt(vector: Any, layout: Layout, cipher: AnyCipher) -> Flat:
    require_key(vector, checked(cipher).key_id)
    spans = layout.parameters, layout.buffers
    *decrypted, noise = cipher._decrypt(vector, *(span.size for span in spans))
    flat = Flat(layout, working=True)
    for span, values in zip(spans, decrypted, strict=True):
        for tensor, _, place in span.pieces(0, span.size):
            piece = values[place]
            if tensor.kind is Kind.RUNNING_VAR:
                # Noise never makes a variance negative. A difference of variances may truly be.
                piece[(piece < 0) & (piece >= -noise)] = 0
            with np.errstate(over="ignore"):
                flat[tensor.name][:] = piece
    try:
        return flat.settled()
    except RangeError:
        return flat  # a sum that is still to be divided: only reading that tensor is an error
