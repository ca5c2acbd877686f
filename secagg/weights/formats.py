"""The bytes of a payload: a degree, a layout, and values that are plaintext or encrypted."""

from secagg._util.binary import Bytes, Reader, pack, raw
from secagg.ckks.cipher import ciphertext_count
from secagg.ckks.stock import StockVector, TenSEALCipher
from secagg.ckks.vector import Encrypted, Vector
from secagg.errors import MessageError, UsageError
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout
from secagg.weights.sealed import AnyCipher, checked, require_key

Store = Flat | Encrypted
_MAGIC, _VERSION = b"SAPL", 1
_FORMS = ("plaintext", "working", "cipher", "tenseal")  # a form's place is stored: append only


def to_bytes(layout: Layout, store: Store, degree: int) -> bytes:
    chunks: list[Bytes]
    if isinstance(store, Flat):
        form, chunks = "working" if store.working else "plaintext", [raw(store.buffer)]
    else:
        form, chunks = "tenseal" if isinstance(store, StockVector) else "cipher", store.chunks()
    head = _MAGIC + pack("BBQ", _VERSION, _FORMS.index(form), degree)
    return b"".join([head, layout.to_bytes(), *chunks])


def from_bytes(data: bytes, cipher: AnyCipher | None) -> tuple[Layout, Store, int]:
    reader = Reader(data, "the payload")
    reader.preamble(_MAGIC, _VERSION)
    form, degree, layout = reader.choice(_FORMS), reader.one("Q"), Layout.read(reader)
    if degree == 0:
        raise reader.malformed("its degree is zero")
    store: Store
    if form == "cipher":
        store = Vector.read(reader, ciphertext_count(layout.parameters.size, layout.buffers.size))
    elif form == "tenseal":
        if not isinstance(cipher, TenSEALCipher):
            raise UsageError(
                "the payload holds TenSEAL vectors; pass cipher=TenSEALCipher(context)"
            )
        store = cipher._read(reader, layout.size)
    elif cipher is not None:
        raise MessageError("plaintext", "the payload is not encrypted; its sender must encrypt it")
    else:
        store = Flat.read(reader, layout, form == "working")
        if form == "working" and not store.working:
            raise reader.malformed("it claims wider dtypes than it has")
    reader.end()
    if cipher is not None and not isinstance(store, Flat):
        require_key(store, checked(cipher).key_id)
    return layout, store, degree
