"""A client's metrics message, and the aggregator's request for the metrics' sums."""

from parsers.common import SERVER, SITES, target
from parsers.rounds import LINEAR, PUBLICS, body_of, fresh, long_body_of
from secagg._util.binary import Reader
from secagg.protocol.messages.framing import SignedBody
from secagg.protocol.messages.metrics import MetricsRequest, metrics_id
from secagg.wire.envelope import Message, Subject, signed

ID, COLLECTOR = metrics_id(LINEAR.opening), LINEAR.open().metrics_collector()
SENT = LINEAR.first.metrics_message({"é": 0.5, "loss": -3.0}, 5)
SERIES = Message.parse(SENT, Subject.UPLOAD).series


@target(body_of(SENT))
def metrics_message(data):
    message = signed(SITES[0], Subject.UPLOAD, ID, data, series=SERIES)
    assert COLLECTOR.check(message, SITES[0].public) == 0
    COLLECTOR.exchange([message], PUBLICS)


@target(long_body_of(list(COLLECTOR.exchange([SENT], PUBLICS).request(PUBLICS[0]))))
def metrics_request(data):
    holder = fresh(LINEAR.steps[0].holders[0])
    holder.answer_metrics(SignedBody.of(SERVER, Subject.SUM, ID, data).messages)
    parsed = MetricsRequest.read(Reader(data, "it"), LINEAR.opening.proposal, holder.offer)
    assert b"".join(parsed.chunks()) == data
