"""The command that runs a round over files, with no service."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from secagg import local
from secagg._util.wording import located
from secagg.cli.common import as_text, print_json, print_table, progress_bar, spelling_of, warn
from secagg.cli.options import AsJson, Clip, Output, Threads
from secagg.errors import StorageError, UsageError
from secagg.federation import rulespec
from secagg.modelfiles import bytensor, modelfile, pretrained, screening
from secagg.roles import Configuration, Mode, Privacy, Result, accounting, as_degrees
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


def _misfits(files: list[Path], reference: Path | None, asked: Configuration) -> dict[int, str]:
    """Return the files that a robust round goes on without. Raise for any that it cannot."""
    counted = {index: path for index, path in enumerate(files) if index not in asked.left_out}
    if asked.mode is not Mode.ROBUST:
        screening.require_alike([*filter(None, [reference]), *counted.values()])
        return {}
    misfits = screening.misfits(counted, reference, asked.quorum)
    for index, reason in misfits.items():
        warn(as_text(f"the round goes on without {files[index]}: {reason}"))
    return misfits


def _template(files: list[Path], sources: list[Path], result: Result) -> Path | None:
    """Return the one of the `sources` that the output takes after, unless that is the reference."""
    admitted = {path for index, path in enumerate(files) if index not in result.rejected}
    selected = {files[index] for index in result.selected}
    sources = sorted((p for p in sources if p in admitted), key=lambda path: path not in selected)
    if len(sources) < 3:  # too few to outvote one
        sources = [path for path in sources if path in selected]
    if not sources:
        return None
    # Under a robust rule, a site whose weights are good may still have a bad config.
    return screening.most_usual(sources) if result.groups else screening.fullest(sources)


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
    if not (folder := next(filter(pretrained.holds_model, inputs), None)):
        modelfile.components_of(files[0])  # a folder with no model is at fault, and not the output
    kind = modelfile.format_of(output, folder)
    sources = [path for path in inputs if _can_shape(path, kind)]
    if kind == "torch":  # a .ckpt output should take its nesting from a .ckpt input
        sources = [path for path in sources if path.suffix == output.suffix] or sources
    modelfile.require_writable(output, next(iter(sources), None))
    if len(counts := _degrees(degrees) or [1] * len(files)) != len(files):
        raise UsageError(
            f"there are {len(counts)} degrees for {len(files)} files; give one for each"
        )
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
    if misfits := _misfits(files, reference, configuration):
        counts = [0 if index in misfits else count for index, count in enumerate(counts)]
        configuration = replace(configuration, degrees=as_degrees(counts))
    start = reference and modelfile.read(reference)

    with progress_bar() as bar:
        counted = zip(bar.track(files, description="encrypting"), counts, strict=True)
        updates = (modelfile.read(path) if count else None for path, count in counted)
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
    result = replace(result, rejected={**result.rejected, **misfits})
    like = reference if sources[:1] == [reference] else _template(files, sources, result)
    modelfile.write(output, result.weights, like)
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
