"""From settings to a round's job, and what that round will cost and give."""

from typing import Any

from secagg.protocol.job import Job, terms_of
from secagg.protocol.settings import Settings
from secagg.protocol.terms import Terms
from secagg.protocol.versions import protocol_for
from secagg.weights.flat import Flat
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
    return protocol_for(job.settings).upload_bytes(job)


def error_bound(job: Job, model: Flat) -> float:
    """For a result of the size of `model`, when every client sends."""
    return job.encoding.with_casts(model, protocol_for(job.settings).expected_error(job))
