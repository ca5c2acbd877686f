"""The command that says what a federation file means, before anything runs."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from secagg.audit import spending
from secagg.cli.common import as_text, load_identity, print_json, update_in, warn
from secagg.cli.options import AsJson, FederationFile, State
from secagg.errors import UsageError
from secagg.federation import trust
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.modelfiles import modelfile
from secagg.roles import limits, precision
from secagg.weights.weights import conformed

_USUAL_DEGREE = 100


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
        int | None,
        Option(
            min=1, help="A usual sample count, if sites state theirs.", show_default="100, and 1"
        ),
    ] = None,
    identity: Annotated[
        Path | None, Option("--identity", "-i", help="A site's key, to read its ledger.")
    ] = None,
    state: State = None,
) -> None:
    """Say whom a federation trusts, whether a model fits it, and what a round will cost."""
    federation = Federation.load(federation_file)
    report: dict[str, Any] = trust.figures(federation)
    lines = trust.in_words(federation)
    # Only the aggregator has the first model, but every party should be able to check the rest.
    if reference or model or federation.model.exists():
        figures, about_model = _tried(federation, model, reference, degree)
        report, lines = report | figures, about_model + lines
    else:
        lines.append(f"The first model, {federation.model}, is not here, so it is not checked.")
    if (certificate := federation.aggregator.certificate) and not certificate.exists():
        lines.append(f"The certificate {certificate} is missing, and the sites need it.")
    site = load_identity(identity) if identity else None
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
    print("\n".join(map(as_text, lines)))


def _tried(
    federation: Federation, model: Path | None, reference: Path | None, degree: int | None
) -> tuple[dict[str, Any], list[str]]:
    """Return a round's size and error, as figures and as sentences. Raise unless the model fits."""
    if reference is None and model is not None and not federation.model.exists():
        raise UsageError(
            f"{federation.model} is not here; get it with `secagg fetch`, "
            "and pass it as --reference"
        )
    start = federation.start(modelfile.read(reference or federation.model))
    scheme = federation.scheme(start)
    parameters, size = scheme.parameters, sum(scheme.segment_bytes(federation.committee))
    layout = parameters.layout
    trained = start
    if model is not None:
        trained = update_in(model, modelfile.read(model), parameters)
    update = conformed(trained, layout, "the model", "dtype")
    change = (checked := scheme.encoding.check(update)).largest_change
    usual, worst = (scheme.expected_error(degree or d) for d in (_USUAL_DEGREE, 1))
    bound, worst_bound = (scheme.encoding.with_casts(update, error) for error in (usual, worst))
    warning = precision.of_update(scheme, worst, change, FILE_KEYS, degree or 1)
    warning = warning or limits.of_cut(parameters, checked.cut, "the model", FILE_KEYS)
    report: dict[str, Any] = {"fits": True, "values": layout.size, "upload_bytes": size}
    report |= {"error_bound": bound, "worst_error_bound": worst_bound, "largest_change": change}
    report["warning"] = warning
    expect = f"Expect an error bound of {bound:.2g}"
    if parameters.declared:
        expect += f" if the sites state sample counts of {degree or _USUAL_DEGREE:,}"
        expect += "" if degree else f", and of {worst_bound:.2g} if they state 1"
    lines = [
        f"The model fits: {len(start):,} tensors, {layout.size:,} values.",
        f"Each upload is {size:,} bytes ({size / layout.size:.1f} a value).",
        expect + (f", against changes of up to {change:.2g}." if model else "."),
    ]
    if parameters.noise and model and not checked.cut:
        report["norm"] = checked.norm
        lines.append(f"Its norm is {checked.norm:.3g}, and clip_norm is {parameters.limit:g}.")
    if warning:
        warn(warning)
    return report, lines
