"""The key holder's verdict on a query: a finding for each client, and the noisy products."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from secagg._util.binary import Bytes, Reader, raw
from secagg._util.pool import mapped
from secagg.ckks import gram, randomness
from secagg.ckks.gram_kernels import PROBES
from secagg.ckks.keys import SecretKey
from secagg.ckks.params import MODULI, Floats, N, Residues
from secagg.encoding.robust import GROUP_NAMES
from secagg.protocol.v1.robust.geometry import GRAM_NOISE, PROBE_LIMIT, SQUARE_RANGE, Geometry
from secagg.protocol.v1.robust.query import PART
from secagg.wire.envelope import Series

_VALID, _OVER_THE_LIMIT, _FAILED_A_PROBE = 0, 1, 3  # to the last two, add the group
_FINDINGS = (
    "",
    *(f"the norm of the {name} is over its limit" for name in GROUP_NAMES),
    *(f"the {name} failed a range probe: the values are far out of range" for name in GROUP_NAMES),
)


def _decrypt(series: Series, count: int, terms: int, factors: Residues, threads: int) -> Floats:
    """The next `count` products of the query, each of `terms` polynomials."""

    def work(task: tuple[int, tuple[int, Bytes]]) -> Floats:
        start, part = task
        reader, size = series.verified(part), min(PART, count - start)
        heads = reader.array(np.uint32, 3 * size).reshape(size, 3)
        polynomials = reader.array(np.uint32, size * terms * 3 * N).reshape(size, terms, 3, N)
        reader.end()
        if (heads >= MODULI).any() or (polynomials.max(axis=-1) >= MODULI).any():
            raise reader.malformed("a residue is not below its prime")
        return gram.decrypt_products(heads, polynomials, factors)

    starts = range(0, count, PART)
    tasks = zip(starts, series.parts(len(starts)), strict=True)
    return np.concatenate(list(mapped(work, tasks, threads)))


@dataclass(frozen=True, repr=False)
class Verdict:
    clients: list[int]
    findings: NDArray[np.uint8]  # for each client, an index into _FINDINGS
    products: Floats  # [group, pair], in steps squared

    @classmethod
    def reach(
        cls, geometry: Geometry, clients: list[int], series: Series, key: SecretKey, threads: int
    ) -> Self:
        """The key holder's side. This verdict is raw: only `blurred` may leave."""
        n, factors = len(clients), gram.decryption_factors(key.residues())
        pairs, findings, products = geometry.pairs(n), np.zeros(n, np.uint8), []
        for group in geometry.groups:
            products.append(_decrypt(series, len(pairs), 2, factors, threads))
            probes = _decrypt(series, n * PROBES, 1, factors, threads).reshape(n, PROBES)
            squares = products[-1][pairs[:, 0] == pairs[:, 1]][:n]
            low, high = SQUARE_RANGE
            findings[(squares < low) | (squares > high)] = _OVER_THE_LIMIT + group
            findings[(np.abs(probes) > PROBE_LIMIT).any(axis=1)] = _FAILED_A_PROBE + group
        series.end()
        return cls(clients, findings, np.array(products))

    def blurred(self, geometry: Geometry) -> Self:
        """With fresh noise, and without rejected updates' products, which may be anything."""
        noise = randomness.gaussian(self.products.size, GRAM_NOISE)
        hidden = self._findings_with_root[geometry.pairs(len(self.clients))].any(axis=1)
        products = np.where(hidden, 0.0, self.products + noise.reshape(self.products.shape))
        return type(self)(self.clients, self.findings, products)

    def to_bytes(self) -> bytes:
        return self.findings.tobytes() + raw(self.products)

    @classmethod
    def read(cls, reader: Reader, geometry: Geometry, clients: list[int]) -> Self:
        groups, pairs = len(geometry.groups), len(geometry.pairs(len(clients)))
        findings = reader.array(np.uint8, len(clients))
        products = reader.array(float, groups * pairs).reshape(groups, pairs)
        reader.end()
        if findings.max() >= len(_FINDINGS) or not np.isfinite(products).all():
            raise reader.malformed("a finding or a product is out of range")
        return cls(clients, findings, products)

    @property
    def _findings_with_root(self) -> NDArray[np.integer]:
        return np.append(self.findings, _VALID)

    @property
    def valid(self) -> list[int]:
        return [self.clients[i] for i in np.flatnonzero(self.findings == _VALID)]

    @property
    def rejected(self) -> dict[int, str]:
        return {self.clients[i]: _FINDINGS[self.findings[i]] for i in np.flatnonzero(self.findings)}

    def matrix(self, geometry: Geometry, group: int) -> Floats:
        """The Gram matrix of the valid updates, and the root; NaN where nothing was measured."""
        rows, columns = geometry.pairs(len(self.clients)).T
        full = np.full((rows[-1] + 1, rows[-1] + 1), np.nan)
        full[rows, columns] = full[columns, rows] = self.products[group]
        kept = np.flatnonzero(self._findings_with_root[: len(full)] == _VALID)
        return full[np.ix_(kept, kept)]
