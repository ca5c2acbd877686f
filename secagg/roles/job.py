"""From a caller's options to a round's terms. What cannot work is refused here."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from secagg._util.checks import positive, whole
from secagg.errors import MismatchError, RangeError, RoundError, UsageError
from secagg.roles.plain import PlainScheme
from secagg.roles.robust import RobustScheme
from secagg.rules.base import Mean, Rule, Sum, require_cohort
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout
from secagg.weights.weights import plain
from secagg.wire.envelope import NOTHING
from secagg.wire.terms import MAX_DEGREE, Proposal, Terms, check_roster_size, reference_digest

Scheme = PlainScheme | RobustScheme


def mode_of(rule: Rule) -> str:
    return {Mean: "mean", Sum: "sum"}.get(type(rule), "robust")


def make_terms(
    layout: Layout,
    clients: int,
    rule: Rule,
    *,
    degrees: Iterable[int] | None,
    max_degree: int | None = None,
    bound: float,
    max_norm: float,
    min_clients: int,
) -> Terms:
    mode, min_clients = mode_of(rule), whole("min_clients", min_clients, 1)
    bound, max_norm = positive("bound", bound), positive("max_norm", max_norm)
    check_roster_size(clients, mode == "robust")
    if degrees is not None and max_degree is not None:
        raise UsageError("pass degrees= if you know them, or max_degree= if clients state them")
    if degrees is None:
        degrees = [1 if max_degree is None else max_degree] * clients
    counts = tuple(whole("a degree", degree, 1, MAX_DEGREE) for degree in degrees)
    if len(counts) != clients:
        raise UsageError(
            f"there are {len(counts)} degrees for {clients} clients; pass one for each"
        )
    quorum = max(min_clients, rule.needs(min_clients), rule.for_statistics().needs(min_clients))
    if clients < quorum:
        raise UsageError(
            f"{rule!r} with min_clients={min_clients} needs at least {quorum} clients, not "
            f"{clients}; add clients, or lower {'f or ' * hasattr(rule, 'f')}min_clients"
        )
    if mode == "mean":
        try:
            require_cohort(np.array(counts, float), min_clients)
        except RoundError as error:
            raise UsageError(str(error)) from None
    return Terms(
        layout,
        mode,
        limit=max_norm if mode == "robust" else bound,
        degrees=counts,
        declared=max_degree is not None,
        min_clients=min_clients,
        quorum=quorum,
        all_pairs=not (rule.norms_only and rule.for_statistics().norms_only),
        rooted=rule._root is not None,
        reducer=rule._reducer,
    )


def conformed_reference(reference: Any, layout: Layout) -> Flat | None:
    if reference is None:
        return None
    flat = plain(reference, "the reference")
    flat.conform(layout, "the reference")
    return flat


def sound_reference(reference: Any, terms: Terms) -> Flat | None:
    """The opener's check, so that no client is blamed for a fault in the reference."""
    flat = conformed_reference(reference, terms.layout)
    if flat is None:
        if terms.robust and (integers := terms.layout.span(Kind.INTEGER).tensors):
            raise UsageError(
                f"a robust round takes integer tensors such as {integers[0].name!r} from the "
                "reference; pass reference=, or leave them out"
            )
        return None
    if terms.mode == "sum":
        raise UsageError("a sum has no reference; leave it out")
    for tensor in terms.layout.stored:
        values = flat[tensor.name]
        if not np.isfinite(values).all() or (
            tensor.kind is Kind.RUNNING_VAR and (values < 0).any()
        ):
            raise RangeError(
                f"tensor {tensor.name!r} of the reference holds NaN, "
                "infinity or a negative variance"
            )
    return flat


def make_scheme(terms: Terms, reference: Flat | None) -> Scheme:
    return (RobustScheme if terms.robust else PlainScheme)(terms, reference)


def root_of(rule: Rule, scheme: Scheme) -> Flat | None:
    """The rule's public root update, if it has one, checked like a client's."""
    if rule._root is None or not isinstance(scheme, RobustScheme):
        return None
    root = plain(rule._root, "the root update")
    root.conform(scheme.terms.layout, "the root update")
    try:
        scheme.measure(root, clip=False)
    except RangeError as error:
        raise RangeError(f"in the root update, {error}") from None
    return root


def agreed_scheme(proposal: Proposal, reference: Any) -> Scheme:
    """A client's or the key holder's scheme, once its reference is seen to be the round's."""
    if (reference is None) != (proposal.reference == NOTHING):
        raise MismatchError(
            "the round has a reference; pass the same model as reference="
            if reference is None
            else "the round has no reference; leave out reference="
        )
    flat = conformed_reference(reference, proposal.terms.layout)
    if reference_digest(flat, proposal.terms.layout) != proposal.reference:
        raise MismatchError(
            "the reference differs from the round's; fetch the current model, and keep it "
            "apart from the copy that you train"
        )
    return make_scheme(proposal.terms, flat)
