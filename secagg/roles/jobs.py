"""From settings to a round's job, and what that round will cost and give."""

from typing import Any

from secagg.protocol.job import Job, terms_of
from secagg.protocol.settings import Settings
from secagg.protocol.terms import Terms
from secagg.protocol.versions import protocol_for
from secagg.weights.layout import Layout


def make_terms(settings: Settings, layout: Layout, clients: int) -> Terms:
    protocol = protocol_for(settings)
    protocol.require_roster(settings.mode, clients)
    terms = terms_of(settings, layout, clients)
    protocol.require_terms(settings, terms)
    return terms


def make_job(settings: Settings, layout: Layout, clients: int, reference: Any) -> Job:
    return Job.of(settings, make_terms(settings, layout, clients), reference)


def upload_bytes(job: Job) -> int:
    return sum(protocol_for(job.settings).segment_bytes(job))


def largest_segment(job: Job) -> int:
    return max(protocol_for(job.settings).segment_bytes(job))


def expected_error(job: Job, degree: int) -> float:
    """When every client sends, and states `degree` if it is asked. Casts come on top of this."""
    return protocol_for(job.settings).expected_error(job, degree)
