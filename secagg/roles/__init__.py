"""The three roles of a round, and what every driver of them shares.

The roles take bytes and return bytes, and each object serves one round. A driver imports from here,
and never from `secagg.protocol`.
"""

from secagg.protocol.committee import Committee
from secagg.protocol.interface import Announced
from secagg.protocol.job import Job
from secagg.protocol.journal import STATE, Journal, Receipt, UploadJournal
from secagg.protocol.phases import Phase
from secagg.protocol.settings import DEFAULT_MAX_DEGREE, Settings, as_degrees
from secagg.protocol.terms import MAX_DEGREE, Terms
from secagg.roles.aggregator import Aggregator
from secagg.roles.client import Client, read_announcement
from secagg.roles.key_holder import KeyHolder, request_id
from secagg.roles.links import KeyHolderLink, LocalLink, conclude
from secagg.roles.result import Outcome, Result

__all__ = [
    "DEFAULT_MAX_DEGREE",
    "MAX_DEGREE",
    "STATE",
    "Aggregator",
    "Announced",
    "Client",
    "Committee",
    "Job",
    "Journal",
    "KeyHolder",
    "KeyHolderLink",
    "LocalLink",
    "Outcome",
    "Phase",
    "Receipt",
    "Result",
    "Settings",
    "Terms",
    "UploadJournal",
    "as_degrees",
    "conclude",
    "read_announcement",
    "request_id",
]
