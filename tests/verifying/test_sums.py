"""A named sum is verified as a round's result is."""

import pytest
from studying import Study
from support import refused

from secagg.protocol.messages.announcement import Announcement
from secagg.protocol.messages.release import signed_release
from secagg.wire.envelope import Message, Subject

pytestmark = pytest.mark.system


def test_a_sum_with_one_changed_bit_is_refused(tmp_path):
    with Study(tmp_path, False) as study:
        assert study.sum(1, 2, 3) == [6] * 3
        salt, announcement, _, part = study.store.get("sums/results/1")
        own = study.identities["aggregator"]
        round_id = Announcement.verified(announcement, own.public).opening.round_id
        *body, last = Message.parse(part, Subject.RELEASE).body
        release = signed_release(own, round_id, b"", [bytes([*body, last ^ 1])])
        study.store.put("sums/results/1", [salt, announcement, *release])
        with refused("false-result", "the sum 'total' does not verify"):
            study.site(0).sum(1, name="total")
