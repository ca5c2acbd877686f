"""A payload's bytes: a sample count, a layout, and values that are plaintext or encrypted."""

from secagg._util.binary import Bytes, Reader, pack, raw
from secagg.ckks.cipher import ciphertext_count
from secagg.ckks.stock import StockVector, TenSEALCipher
from secagg.ckks.vector import Encrypted, Vector
from secagg.errors import MessageError, UsageError
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout
from secagg.weights.sealed import AnyCipher, checked, require_key
from secagg.weights.tree import Tree

Store = Flat | Encrypted
_MAGIC = b"SAPL"
_FLAT, _NESTED = 1, 2  # format versions; only a nested model is written in the second
_FORMS = ("plaintext", "working", "cipher", "tenseal")  # indices are stored, so only append


def to_chunks(layout: Layout, store: Store, degree: int) -> list[Bytes]:
    """Return the bytes in pieces, of which the values are not copies."""
    chunks: list[Bytes]
    if isinstance(store, Flat):
        form, chunks = "working" if store.working else "plaintext", [raw(store.buffer)]
    else:
        form, chunks = "tenseal" if isinstance(store, StockVector) else "cipher", store.chunks()
    version, nesting = (_FLAT, b"") if layout.tree is None else (_NESTED, layout.tree.to_bytes())
    head = _MAGIC + pack("BBQ", version, _FORMS.index(form), degree)
    return [head, layout.to_bytes(), nesting, *chunks]


def from_bytes(
    data: Bytes, cipher: AnyCipher | None, *, reuses: bool = False
) -> tuple[Layout, Store, int]:
    """If this `reuses` the data, which must then be a bytearray, plaintext values stay in it."""
    reader = Reader(data, "the payload")
    version = reader.preamble(_MAGIC, _FLAT, _NESTED)
    form, degree, layout = reader.choice(_FORMS), reader.one("Q"), Layout.read(reader)
    if degree == 0:
        raise reader.malformed("its degree is zero")
    if version == _NESTED:
        with reader.checking():
            layout = Layout(layout.values(), layout.container, Tree.read(reader))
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
        store = Flat.read(reader, layout, form == "working", data if reuses else None)
        if form == "working" and not store.working:
            raise reader.malformed("it is marked as widened, but has no dtype that widens")
    reader.end()
    if cipher is not None and not isinstance(store, Flat):
        require_key(store, checked(cipher).key_id)
        store = store.with_cipher(cipher)
    return layout, store, degree
