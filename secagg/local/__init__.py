"""`aggregate`: one round with every role in this process, through the real wire bytes."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

from secagg._util.checks import flag
from secagg._util.files import PathLike
from secagg.local.running import run_round
from secagg.roles import Bound, Configuration, Privacy, Result, as_degrees
from secagg.rules.base import RuleLike, as_rule

__all__ = ["aggregate", "run_round"]


def aggregate(
    updates: Iterable[Any],
    *,
    degrees: Iterable[int] | None = None,
    reference: Any = None,
    rule: RuleLike | None = None,
    bound: Bound | None = None,
    max_norm: float | None = None,
    bits: int | None = None,
    clip: bool = False,
    engine: str = Configuration.engine,
    min_clients: int = Configuration.min_clients,
    threads: int | None = None,
    progress: bool = False,
    plaintext: bool = False,
    spool: PathLike | None = None,
    executor: Executor | None = None,
    key_holders: int | None = None,
    colluding: int | None = None,
    kinds: Mapping[Any, str] | None = None,
    privacy: Privacy | None = None,
) -> Result:
    """Run one encrypted round over `updates`, with every role in this process.

    Args:
        updates: `Weights`, or anything that makes them. An iterator is read once, one update at a
            time. Its updates are kept in memory, and encrypted on disk once they are large.
        degrees: Each update's sample count. By default all weigh the same. A count of 0 leaves its
            update out.
        reference: A public model, usually the last round's. Only differences from it are encrypted.
        rule: One of `secagg.rules`, or a function of a `rules.Gram`. By default, the weighted mean.
        bound: For the mean or the sum, a limit on each parameter's distance from the reference.
            The error grows with it. A mapping gives each tensor a bound of its own. By default the
            round sets each tensor's range from the updates, and is as exact as the dtype.
        max_norm: For a robust rule, a limit on that distance's norm. The error grows with it. By
            default it is the largest norm that is within 256 times the median.
        bits: For the mean or the sum, send this many bits a value, from 6 to 32. The result has
            more noise and no bias.
        clip: Cut an update down to `bound` or `max_norm` and warn, in place of refusing it.
        engine: "native", or "seal" to have Microsoft SEAL multiply by the keys, which is slower.
        min_clients: The fewest updates that a result may rest on.
        threads: The most threads to use. By default, one for each core.
        progress: Show a progress bar.
        plaintext: Run the same checks and rule with no encryption, for tuning and comparison.
        spool: A folder for the uploads. By default they stay in memory, or go to a temporary folder
            if they are large.
        executor: Where to run sums and inner products. By default, in this process.
        key_holders: How many parties share each client's key, from 1 to 32. By default, 3.
        colluding: How many key holders may collude with the aggregator. By default, under a third
            of them, but at least one of two or more. A robust rule needs more than twice as many
            key holders.
        kinds: The `Kind` of each tensor whose name does not show it, by name or by index in a list.
        privacy: Clip each update, and have each add a share of the noise. This needs the mean or
            the sum, and equal sample counts. The nearer `min_clients` is to the number of updates,
            the less noise there is.
    """
    configuration = Configuration(
        rule=as_rule(rule),
        degrees=as_degrees(degrees),
        bound=bound,
        max_norm=max_norm,
        bits=bits,
        min_clients=min_clients,
        engine=engine,
        key_holders=Configuration.key_holders if key_holders is None else key_holders,
        colluding=colluding,
        kinds=kinds,
        privacy=privacy,
    )
    return run_round(
        updates,
        configuration,
        reference,
        clip=flag("clip", clip),
        threads=threads,
        progress=flag("progress", progress),
        plaintext=flag("plaintext", plaintext),
        spool=spool,
        executor=executor,
    )
