"""Which models a node may give its handlers: the first, and those that verified sums lead to."""

from contextlib import suppress
from logging import WARNING
from pathlib import Path

from flwr.app import ConfigRecord
from flwr.common import log

from secagg._util import files
from secagg.errors import MessageError, StorageError
from secagg.federation.label import Label
from secagg.flower import records
from secagg.flower.config import NodeConfig
from secagg.flower.lineage import OPTIMISER_REMEDY, Lineage, digest_of
from secagg.flower.updates import Reference
from secagg.roles import Endorsement, false_result, naming, verified_result
from secagg.storage.verified import First, VerifiedFiles
from secagg.weights import Weights


def first_model(config: NodeConfig, stated: bytes) -> bytes:
    """Return the first model's digest. Unless the node names one, it keeps the first `stated`."""
    if named := config.model_digest:
        return named
    if kept := (verified := VerifiedFiles(config.folder)).first():
        return kept.digest
    verified.keep_first(First(stated, 0))
    log(
        WARNING,
        "secagg: this node has no secagg-model-digest, so it verifies this run from the model with "
        "the digest %s, and accepts no other; compare that with the other nodes",
        stated.hex(),
    )
    return stated


def accepted(config: NodeConfig, control: ConfigRecord, model: Weights, label: Label) -> Lineage:
    """Return the lineage of a round's model, or raise if no handler may have that model."""

    def refusal(reason: str, *remedies: str) -> MessageError:
        return false_result(reason, f"round {label.number}'s model", *remedies)

    stated, digest = Lineage.from_bytes(records.bytes_in(control, "lineage")), digest_of(model)
    first, reached = first_model(config, stated.first), _reached(config, label)
    if stated.first != first or not (stated.number or digest == first):
        source = "secagg-model-digest" if config.model_digest else "first model in this run"
        raise refusal(
            f"it does not start from this node's {source}, {first.hex()}",
            "if all sites agree on another first model, start a new run, and name that model in "
            "any secagg-model-digest",
        )
    if not stated.number:
        stated = Lineage.of_first(first)
    elif not _is_endorsed(config, stated, [*records.endorsements_in(control), reached]):
        raise refusal(
            "too few of the nodes that this one knows have endorsed it",
            "check this node's secagg-roster and secagg-key-holders",
        )
    if reached:  # the model stays after a failed round, and never goes back
        last = Endorsement.verified(reached, config.aggregator)
        if stated.number <= last.number and stated.model != last.model:
            raise refusal("this node has already verified a later or another one")
    if not config.takes_optimiser:
        if digest != stated.model:
            raise refusal("it is not the result of the last verified sum", OPTIMISER_REMEDY)
        if stated.has_gap and not config.has_coordinate_wise_rule:
            raise refusal("an earlier model rests on the server's word", OPTIMISER_REMEDY)
    _reach(config, label, stated)
    return stated.stepped_to(digest)


def verify(config: NodeConfig, messages: list[bytes]) -> bytes:
    """Compute a round's result from its announcement and release, and return an endorsement.

    A node keeps a reference only for an announcement that it has checked, so it needs no witnesses.
    """
    announced, label = config.announced(messages[0])
    if (reference := Reference.kept(config, messages[0])) is None:
        if reached := _reached(config, label):  # the server may have lost the first reply
            return reached
        raise MessageError("wrong-round", f"this node has not trained in round {label.number}")
    with naming(f"round {label.number}'s result"):
        result = verified_result(
            announced, messages[1:], reference.model, None, engine=config.engine
        )
        result = _like(reference.model, result)
    return _reach(config, label, reference.lineage.followed_by(result, announced.parameters))


def countersigned(config: NodeConfig, messages: list[bytes]) -> list[bytes]:
    """Endorse a lineage as a key holder, if enough sites have. Nodes without a roster need that."""
    if messages and _is_endorsed(config, stated := Lineage.from_bytes(messages[0]), messages[1:]):
        return [_endorsement(config, stated)]
    return []


def _like(model: Weights, result: Weights) -> Weights:
    """Return the result in the model's order. The server must not choose its names or dtypes."""
    own, theirs = ({n: (x.shape, x.dtype) for n, x in w.layout.items()} for w in (model, result))
    if own != theirs:
        raise false_result("its arrays have other names, shapes or dtypes than the model's")
    return Weights({name: result[name] for name in own})


def _is_endorsed(config: NodeConfig, stated: Lineage, endorsements: list[bytes]) -> bool:
    digests = stated.model, stated.context(config.run)
    firsts = config.witnesses.vouched_from(endorsements, config.aggregator, stated.number, *digests)
    return stated.first in firsts


def _endorsement(config: NodeConfig, lineage: Lineage) -> bytes:
    own = config.identity
    return lineage.endorsement(own.public, config.run).signed_by(own, config.aggregator)


def _path(config: NodeConfig, label: Label) -> Path:
    return config.folder / "reached" / str(label.series)


def _reached(config: NodeConfig, label: Label) -> bytes:
    """Return the node's own endorsement of the last model in this series, if it has one."""
    if not (path := _path(config, label)).exists():
        return b""
    with suppress(MessageError):
        Endorsement.verified(data := files.read(path), config.aggregator)
        return data
    raise StorageError(f"{path} is damaged; delete it, or start a new run")


def _reach(config: NodeConfig, label: Label, lineage: Lineage) -> bytes:
    """Endorse a model, and keep that on the disk as the last one of this series."""
    endorsement = _endorsement(config, lineage)
    if lineage.number and endorsement != _reached(config, label):
        files.make_folder((path := _path(config, label)).parent)
        with files.atomic(path) as file:
            file.write(endorsement)
    return endorsement
