"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

FederationFile = Annotated[Path, Argument(help="The federation's TOML file.")]
IdentityFile = Annotated[
    Path,
    Option(
        "--identity",
        "-i",
        help="This party's key. Its passphrase, if any, is read from SECAGG_PASSPHRASE.",
    ),
]
Output = Annotated[
    Path,
    Option(
        "--output", "-o", help="A .safetensors, .npz, .pt or .ckpt file, or a Hugging Face folder."
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the outcome, or the error, as JSON.")]
Threads = Annotated[int | None, Option(help="The most threads to use.", show_default="all cores")]
State = Annotated[
    Path | None,
    Option(help="The folder for durable state.", show_default="beside the key, NAME.state"),
]
Patience = Annotated[float, Option(help="Seconds to keep trying to reach the aggregator.")]
Clip = Annotated[
    bool, Option("--clip", help="Cut an update down to the limit instead of refusing it.")
]
