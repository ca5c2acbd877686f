"""Why a round gives way to the next one. Sites tell by these texts, so they must not change."""

from secagg.audit import records
from secagg.audit.records import FAILED, Record

FILE_CHANGED = "the federation file changed before any upload, so the next round takes its place"
UNATTENDED = "no site joined it, so the next round takes its place"


def is_replaced(record: Record) -> bool:
    """Return whether the next round takes the updates that were trained for this one."""
    is_ours = record["outcome"] == FAILED and record["reason"] in (FILE_CHANGED, UNATTENDED)
    return is_ours or records.is_replaced(record)
