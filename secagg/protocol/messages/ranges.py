"""The message in which the aggregator announces a round's ranges (spec §12)."""

from secagg._util.binary import Bytes, Reader, pack
from secagg.errors import MessageError
from secagg.protocol.messages.announcement import Announcement, Opening
from secagg.protocol.messages.framing import digest_of, flags, read_flags
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import LEAST_BITS, Parameters
from secagg.protocol.ranges import LEVELS, Ranges, most_width
from secagg.protocol.sizes import amplitude, stated_tensors
from secagg.ring.rounded import Rounded
from secagg.weights.layout import Kind
from secagg.wire.envelope import Message, Subject, signed
from secagg.wire.identity import Identity


def _body(ranges: Ranges, opening: Opening) -> bytes:
    head = flags(ranges.clients, opening.proposal.parameters.clients) + pack("Q", ranges.total)
    return head + bytes(ranges.levels) + bytes(ranges.widths)


def opening_under(ranges: Ranges, opening: Opening) -> Opening:
    """Return the stage of the uploads. Its id binds each upload and share to these ranges."""
    return opening.at(digest_of("ranges", _body(ranges, opening)))


def signed_ranges(ranges: Ranges, identity: Identity, opening: Opening) -> bytes:
    return signed(identity, Subject.RANGES, opening.round_id, _body(ranges, opening))


def verified_ranges(data: Bytes, announcement: Announcement) -> Ranges:
    """Read the ranges of the announced round. No check here depends on a client's update."""
    parameters, message = announcement.parameters, Message.parse(data, Subject.RANGES)
    reader = message.verify(announcement.proposal.aggregator, announcement.opening.round_id).alone()
    clients, total = tuple(read_flags(reader, parameters.clients)), reader.one("Q")
    count = len(stated_tensors(parameters))
    levels = tuple(reader.take(1 if parameters.mode is Mode.ROBUST else count))
    ranges = Ranges(clients, total, levels, tuple(reader.take(count)))
    reader.end()
    most = sum(parameters.degrees[client] for client in clients)
    least = len(clients) if parameters.declared else most
    if len(clients) < parameters.quorum or not least <= total <= most:  # [G5]
        raise reader.malformed("it has too few clients, or a total that they cannot have")
    if parameters.mode is Mode.LINEAR:
        _require_widths(ranges, parameters, reader)
    elif not levels[0]:  # [G6]
        raise reader.malformed("its limit on a norm is 0")
    return ranges


def _require_widths(ranges: Ranges, parameters: Parameters, reader: Reader) -> None:
    """Check [G6] and [G7]."""
    entries = zip(stated_tensors(parameters), ranges.levels, ranges.widths, strict=True)
    most, usable = most_width(parameters), {0}
    for tensor, level, width in entries:
        is_parameter = tensor.kind is Kind.PARAMETER
        if width not in usable and LEAST_BITS <= width <= most:
            steps = amplitude(Rounded(width, parameters.clients), len(ranges.clients))
            usable |= {width} if steps > 0 else set()
        is_ranged = is_parameter and level > 0
        if (
            level > (LEVELS if is_parameter else 1)
            or width not in usable
            or is_ranged != (width > 0)
        ):
            raise reader.malformed(f"the level or the width of {tensor.name!r} is out of range")
        if width and parameters.bits not in (None, width):
            cause = f"the ranges have {width} bits a value, and the round has {parameters.bits}"
            raise MessageError("policy", cause, option="bits")
