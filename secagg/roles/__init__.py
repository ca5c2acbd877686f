"""The three roles of a round, and what every driver of them shares.

The roles take bytes and return bytes, and each object serves one round. A driver imports from here,
and never from `secagg.protocol`.
"""

from secagg.encoding.base import Checked
from secagg.protocol import accounting
from secagg.protocol.charter import Outline
from secagg.protocol.committee import MOST_HOLDERS, Committee
from secagg.protocol.interface import Announced
from secagg.protocol.job import Job
from secagg.protocol.journal import STATE, Journal, Receipt, UploadJournal
from secagg.protocol.metrics import Evaluation, Means, Poll, only_in_protocol_2, usable
from secagg.protocol.phases import Phase
from secagg.protocol.privacy import (
    Ledger,
    Noise,
    Privacy,
    checked_epsilon,
    multiplier_for,
    no_metrics,
)
from secagg.protocol.configuration import DEFAULT_MAX_DEGREE, NO_SAMPLES, Bound, Settings, as_degrees
from secagg.protocol.parameters import MAX_DEGREE, Policy, Terms
from secagg.roles.aggregator.role import Aggregator
from secagg.roles.client import Client, model_digest, parties_of, read_announcement, upload_id
from secagg.roles.key_holder import KeyHolder, outline_of, request_id, resumed
from secagg.roles.links import KeyHolderLink, LocalLink, conclude
from secagg.roles.aggregator.polling import hand_in
from secagg.roles.result import Outcome, Progress, Result

__all__ = [
    "DEFAULT_MAX_DEGREE",
    "MAX_DEGREE",
    "MOST_HOLDERS",
    "NO_SAMPLES",
    "STATE",
    "Aggregator",
    "Announced",
    "Bound",
    "Checked",
    "Client",
    "Committee",
    "Evaluation",
    "Job",
    "Journal",
    "KeyHolder",
    "KeyHolderLink",
    "Ledger",
    "LocalLink",
    "Means",
    "Noise",
    "Outcome",
    "Outline",
    "Phase",
    "Policy",
    "Poll",
    "Privacy",
    "Progress",
    "Receipt",
    "Result",
    "Settings",
    "Terms",
    "UploadJournal",
    "accounting",
    "as_degrees",
    "checked_epsilon",
    "conclude",
    "hand_in",
    "model_digest",
    "multiplier_for",
    "no_metrics",
    "only_in_protocol_2",
    "outline_of",
    "parties_of",
    "read_announcement",
    "request_id",
    "resumed",
    "upload_id",
    "usable",
]
