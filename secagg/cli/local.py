"""The command that runs a round over files, with no service."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from secagg import local
from secagg._util.wording import located
from secagg.cli.common import print_json, print_table, progress_bar, spelling_of
from secagg.cli.options import AsJson, Clip, Output, Threads
from secagg.errors import StorageError, UsageError
from secagg.federation import rulespec
from secagg.modelfiles import bytensor, modelfile, pretrained
from secagg.roles import Configuration, Privacy, accounting, as_degrees
from secagg.roles.result import explained_outcomes

_AUTOMATIC = "set by the round"


def _degrees(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise UsageError(f"--degrees takes whole numbers like 600,100,300, not {text!r}") from None


def _privacy(**options: Any) -> Privacy | None:
    if not (given := {name: value for name, value in options.items() if value is not None}):
        return None
    if not given.keys() >= {"clip_norm", "noise_multiplier"}:
        raise UsageError("privacy takes both --clip-norm and --noise-multiplier")
    return Privacy(**given)


def _can_shape(path: Path, kind: str) -> bool:
    """Return whether this model can be the template for an output in the format `kind`."""
    own = modelfile.format_of(path)
    return own == kind or (own, kind) == ("folder", "safetensors")


def aggregate(
    files: Annotated[
        list[Path],
        Argument(help="Models: .safetensors, .npz, torch checkpoints or Hugging Face folders."),
    ],
    output: Output,
    rule: Annotated[
        str,
        Option(
            help=f"One of {', '.join(rulespec.RULES)}; with options like 'multi-krum(f=1)', "
            "and steps like 'mixing(f=1) + geometric-median'."
        ),
    ] = "mean",
    degrees: Annotated[str | None, Option(help="Sample counts, like 600,100,300.")] = None,
    reference: Annotated[
        Path | None, Option(help="A public model; only differences from it are encrypted.")
    ] = None,
    bound: Annotated[
        str | None,
        Option(
            help="A linear round's limit on each value. For one limit per tensor, write "
            "sums=1e6,squares=1e9.",
            show_default=_AUTOMATIC,
        ),
    ] = None,
    max_norm: Annotated[
        float | None, Option(help="A robust round's limit on the norm.", show_default=_AUTOMATIC)
    ] = None,
    bits: Annotated[
        int | None,
        Option(help="Send this many bits a value, from 6 to 32.", show_default="full precision"),
    ] = None,
    min_clients: Annotated[
        int, Option(help="The fewest updates in a result.")
    ] = Configuration.min_clients,
    engine: Annotated[
        str, Option(help="The encryption engine: native, or the far slower seal.")
    ] = Configuration.engine,
    clip: Clip = False,
    threads: Threads = None,
    as_json: AsJson = False,
    key_holders: Annotated[
        int, Option(help="How many key holders share each key.")
    ] = Configuration.key_holders,
    colluding: Annotated[
        int | None, Option(help="How many key holders may collude with the aggregator.")
    ] = None,
    kinds: Annotated[
        str | None, Option(help="Marks tensors as running statistics, like 3=running_var.")
    ] = None,
    clip_norm: Annotated[
        float | None, Option(help="For privacy: the norm that each update is clipped to.")
    ] = None,
    noise_multiplier: Annotated[
        float | None, Option(help="For privacy: the sum's noise, in units of that norm.")
    ] = None,
    delta: Annotated[
        float | None, Option(help="For privacy: epsilon's delta.", show_default="1e-5")
    ] = None,
    colluding_clients: Annotated[
        int | None,
        Option(help="For privacy: the sites whose noise does not count.", show_default="1"),
    ] = None,
) -> None:
    """Run one encrypted round over model files, with every role in this process."""
    for path in files:
        if path.exists() or path.suffix:  # a missing folder has no format
            modelfile.format_of(path)
    if missing := [path for path in files if not path.exists()]:
        raise StorageError(f"{missing[0]} does not exist")
    inputs = [*filter(None, [reference]), *files]
    kind = modelfile.format_of(output, next(filter(pretrained.holds_model, inputs), None))
    sources = [path for path in inputs if _can_shape(path, kind)]
    if kind == "torch":  # a .ckpt output should take its nesting from a .ckpt input
        sources.sort(key=lambda path: path.suffix != output.suffix)
    modelfile.require_writable(output, next(iter(sources), None))
    if len(counts := _degrees(degrees) or [1] * len(files)) != len(files):
        raise UsageError(
            f"there are {len(counts)} degrees for {len(files)} files; give one for each"
        )
    start = reference and modelfile.read(reference)
    configuration = Configuration(
        rule=rulespec.parse(rule),
        degrees=as_degrees(counts),
        bits=bits,
        bound=None if bound is None else bytensor.typed_bound("--bound", bound),
        kinds=None if kinds is None else bytensor.typed_kinds("--kinds", kinds),
        max_norm=max_norm,
        min_clients=min_clients,
        engine=engine,
        key_holders=key_holders,
        colluding=colluding,
        privacy=_privacy(
            clip_norm=clip_norm,
            noise_multiplier=noise_multiplier,
            delta=delta,
            colluding_clients=colluding_clients,
        ),
    )

    with progress_bar() as bar:
        updates = map(modelfile.read, bar.track(files, description="encrypting"))
        try:
            result = local.run_round(
                updates,
                configuration,
                start,
                clip=clip,
                threads=threads,
                spelling=spelling_of(aggregate),
            )
        except UsageError as error:
            if isinstance(error.party, int):
                raise located(error, f"in {files[error.party]}, ") from None
            raise
    # The config of a model that the rule has turned down must not reach the output.
    trusted = {reference, *(files[index] for index in result.selected)}
    pretrained.require_one_scaling(path for path in inputs if path in trusted)
    modelfile.write(output, result.weights, next((p for p in sources if p in trusted), None))
    norms = result.groups["parameters"].norms if result.groups else [math.nan] * len(files)
    columns = files, norms, result.coefficients, explained_outcomes(result)
    rows = [
        {"file": str(path), "norm": float(norm) if math.isfinite(norm) else None}
        | {"coefficient": float(coefficient), "outcome": outcome}
        for path, norm, coefficient, outcome in zip(*columns, strict=True)
    ]
    if as_json:
        fields = "selected", "rejected", "error_bound", "upload_bytes", "epsilon"
        figures = {name: getattr(result, name) for name in fields}
        return print_json({"output": str(output), **figures, "updates": rows})
    shown = [key for key in rows[0] if result.groups or key != "norm"]
    print_table(shown, ([row[key] for key in shown] for row in rows))
    print(
        f"Wrote {output}. Error bound {result.error_bound:.2g}; "
        f"{result.upload_bytes:,} bytes an upload."
    )
    if configuration.privacy and result.epsilon is not None:
        epsilon = accounting.shown(result.epsilon)
        print(f"This round's epsilon is {epsilon}, at delta {configuration.privacy.delta:g}.")
