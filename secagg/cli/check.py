"""The command that says what a federation file means, before anything runs."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from secagg.audit import spending
from secagg.audit.checkpoint import first_digest
from secagg.cli.common import as_text, load_identity, print_json, update_in, warn
from secagg.cli.options import AsJson, FederationFile, State
from secagg.errors import UsageError
from secagg.federation import listing, needs, trust
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.modelfiles import modelfile
from secagg.modelfiles.meaning import require_like_first
from secagg.roles import Mode, has_statements, limits, precision
from secagg.roles.forecast import forecast
from secagg.weights.weights import conformed
from secagg.wire.identity import Identity


def check(
    federation_file: FederationFile,
    model: Annotated[
        Path | None, Argument(help="A trained model to try.", show_default="the first model")
    ] = None,
    reference: Annotated[
        Path | None,
        Option(help="The model that it was trained from.", show_default="the first model"),
    ] = None,
    as_json: AsJson = False,
    degree: Annotated[
        int, Option(min=1, help="A usual sample count, which matters under a bound.")
    ] = 100,
    identity: Annotated[
        Path | None, Option("--identity", "-i", help="Your key, to check that it is a member.")
    ] = None,
    state: State = None,
) -> None:
    """List a federation's members and its fingerprint, and say whom it trusts.

    It also says whether a model fits the federation, and what a round will cost.
    """
    federation = Federation.load(federation_file)
    report: dict[str, Any] = listing.figures(federation) | trust.figures(federation)
    listed, site = listing.in_words(federation), None
    if identity:
        report["member"] = member = _member(federation, identity, site := load_identity(identity))
        name = f" {member['name']!r}" if member["name"] else ""
        listed.append(f"{identity} is the {' and '.join(member['roles'])}{name}.")
    lines = trust.in_words(federation)
    # Only the aggregator has the first model, but every party should be able to check the rest.
    if reference or model or (federation.model and federation.model.exists()):
        figures, about_model = _tried(federation, model, reference, degree)
        report, lines = report | figures, about_model + lines
    elif federation.model:
        lines.append(f"The first model, {federation.model}, is not here, so it is not checked.")
    if (certificate := federation.aggregator.certificate) and not certificate.exists():
        lines.append(f"The certificate {certificate} is missing, and the sites need it.")
    report["privacy"] = privacy = spending.figures(federation, identity=site, state=state)
    lines += spending.in_words(privacy) if privacy else ()
    for warning in (
        limits.unused(federation.configuration, False, FILE_KEYS),
        precision.of_noise(federation.any_parameters(), len(federation.sites), FILE_KEYS),
        spending.of_delta(federation),
    ):
        if warning:
            warn(warning)
    if as_json:
        return print_json(report)
    print("\n".join(map(as_text, [*listed, "", *lines])))


def _member(federation: Federation, path: Path, party: Identity) -> dict[str, Any]:
    if not (roles := listing.roles(federation, party.public)):
        raise UsageError(
            f"in {federation.path}, no member has the identity of {path}, {party.public.hex()}; "
            "check that this is the right key, or send that identity to the coordinator"
        )
    return {"name": federation.name_of(party.public), "roles": roles}


def _about_digest(federation: Federation, digest: str) -> str:
    if federation.model_digest is None:
        return (
            "If no round has had a result yet, name the first model by adding "
            f'model_digest = "{digest}" at the top of the file.'
        )
    if federation.model_digest.hex() == digest:
        return "The first model is the one that model_digest names."
    warn(
        f"model_digest does not name {federation.model}. That is right only if the sites have "
        "agreed to go on from a later model"
    )
    return f"The first model's digest is {digest}."


def _tried(
    federation: Federation, model: Path | None, reference: Path | None, degree: int
) -> tuple[dict[str, Any], list[str]]:
    """Return a round's size and error, as figures and as sentences. Raise unless the model fits."""
    if not (source := reference or federation.model) or not (reference or source.exists()):
        raise UsageError(
            f"{source or 'the first model'} is not here; get it with `secagg fetch`, "
            "and pass it as --reference"
        )
    start = modelfile.read(source)
    first, start = start.layout, federation.start(start)
    scheme = federation.scheme(start)
    parameters, layout, update, trained_as = scheme.parameters, scheme.parameters.layout, None, None
    if model is not None:
        require_like_first(model, source)
        part = update_in(model, modelfile.read(model), parameters, start)
        update, trained_as = conformed(part, layout, "the model", "dtype"), part.trained_as
    found = forecast(scheme, federation.committee, degree, update, trained_as)
    if found.refusal:
        raise found.refusal
    size, bound, checked = found.upload_bytes, found.error_bound, found.checked
    change = max(checked.changes.values(), default=0.0) if checked else 0.0
    warning = limits.of_cut(parameters, checked.cut if checked else (), "the model", FILE_KEYS)
    report: dict[str, Any] = {"fits": True, "values": layout.size, "upload_bytes": size}
    report |= {"error_bound": bound, "largest_change": change, "warning": warning}
    varies = has_statements(parameters) and parameters.mode is Mode.LINEAR
    alike = " if the sites' sample counts are alike" if varies and parameters.declared else ""
    about = ("about " if model else "at most ") * varies
    lines = [
        f"The model fits: {len(start):,} tensors, {layout.size:,} values.",
        f"Each upload is {about}{size:,} bytes ({size / layout.size:.1f} a value){alike}.",
    ]
    if not reference:
        report["model_digest"] = digest = first_digest(start).hex()
        lines.append(_about_digest(federation, digest))
    if has_statements(parameters):
        lines.append("Each round sets its own ranges, so a site waits for the others to submit.")
    if bound is None:
        lines.append("For the error bound, name a trained model after the federation file.")
    else:
        is_by_count = parameters.declared and parameters.limit is not None
        counts = f" if the sites state sample counts of {degree:,}" if is_by_count else ""
        against = f", against changes of up to {change:.2g}" if model else ""
        lines.append(f"Expect an error bound of {bound:.2g}{counts}{against}.")
    if parameters.noise and checked and not checked.cut:
        report["norm"] = checked.norm
        lines.append(f"Its norm is {checked.norm:.3g}, and clip_norm is {parameters.limit:g}.")
    report["needs"] = needed = needs.figures(federation, scheme, first)
    lines += needs.in_words(federation, needed)
    if warning:
        warn(warning)
    return report, lines
