"""A study as one web page, which has no script and loads nothing."""

from collections import defaultdict
from typing import Any

from secagg._util import extras

extras.require("cli", "jinja2")

import jinja2

from secagg.audit import spending
from secagg.audit.chain import DETAILS, FIGURES, sections_for
from secagg.audit.records import Record, SiteRecord, ranges
from secagg.audit.spending import PrivacyFigures
from secagg.audit.verdict import Verdict
from secagg.federation.file import Federation
from secagg.report import findings
from secagg.report.charts import Chart
from secagg.roles import accounting

_MOST_CURVES = 64
_PLANNED = 50  # the most points that are drawn for the rounds to come


def _curves(records: list[Record], last: int) -> dict[str, Any]:
    series = defaultdict[str, dict[int, float]](dict)
    for record in records:
        for name, mean in record.get("metrics", {}).items():
            series[name][record["round"]] = mean
    longest = sorted(series, key=lambda name: (-len(series[name]), name))
    curves = {name: Chart(series[name], last) for name in longest[:_MOST_CURVES]}
    return {"curves": curves, "undrawn": longest[_MOST_CURVES:]}


def _grid(records: list[Record]) -> dict[str, Any]:
    """Return each site's outcome by round, and the sites grouped by why they were left out."""
    cells = defaultdict[str, dict[int, SiteRecord]](dict)
    reasons = defaultdict[tuple[str, str, str | None], list[int]](list)
    for record in records:
        for site in record["sites"]:
            cells[site["name"]][record["round"]] = site
            if site["outcome"] != "selected":
                reasons[site["name"], site["outcome"], site["reason"]].append(record["round"])
    alike = defaultdict[tuple[str, str | None, str], list[str]](list)
    for (name, outcome, reason), numbers in reasons.items():
        alike[outcome, reason, ranges(numbers)].append(name)
    return {"cells": cells, "reasons": alike}


def _epsilons(
    federation: Federation, records: list[Record], verdict: Verdict, known: PrivacyFigures
) -> Chart | None:
    """Return the chart of ε: by the records so far, and then as planned."""
    if not (records and (privacy := federation.configuration.privacy)):
        return None
    last, of_sums = verdict.checkpoint.ended, spending.cost_of_sums(verdict.sums, privacy)
    costs, to_come = spending.costs_by_round(records, last, privacy), known["rounds_to_come"] or 0
    each = accounting.cost_of([privacy.noise_multiplier])
    for more in {-(-to_come * step // _PLANNED) for step in range(1, _PLANNED + 1)}:
        costs[last + more] = costs[last] + more * each
    values = {n: accounting.epsilon_of(of_sums + costs[n], privacy.delta) for n in sorted(costs)}
    return Chart(values, last + to_come, {1: known["budget"]}, from_zero=True)


def page(
    federation: Federation, identity: bytes, verdict: Verdict, privacy: PrivacyFigures | None = None
) -> tuple[str, list[str]]:
    """Return the HTML and its notes. They show only what this identity's records contain."""
    records, last = list(verdict.chain.sound.values()), verdict.checkpoint.ended
    changes = {r["round"]: change for r in records if (change := r.get("change"))}
    times = {r["round"]: seconds for r in records if (seconds := r.get("seconds")) is not None}
    sizes = {number: each.get("size", each["norm"]) for number, each in changes.items()}
    limits = {number: each["limit"] for number, each in changes.items() if "limit" in each}
    is_aggregator = identity == federation.aggregator.identity
    undone, jumps = findings.undone(records), findings.jumps(records)
    notes, sections = findings.notes(records, undone, jumps), sections_for(federation, identity)
    notes += findings.of_sums(verdict.sums)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    text = templates.get_template("page.html").render(
        federation=federation,
        reader="the aggregator" if is_aggregator else federation.name_of(identity) or "a party",
        sees_figures=FIGURES in sections,
        sees_details=DETAILS in sections,
        verdict=verdict,
        records=records,
        notes=notes,
        undone=undone,
        jumps=jumps,
        change=sizes and Chart(sizes, last, limits),
        change_options={each.get("option", "") for each in changes.values()},
        times=times and Chart(times, last, from_zero=True),
        ranges=ranges,
        shown_epsilon=accounting.shown,
        privacy=privacy and spending.in_words(privacy),
        epsilons=privacy and _epsilons(federation, records, verdict, privacy),
        sums=[(verdict.sums.chain.sound[n], each) for n, each in verdict.sums.descriptions.items()],
        **_curves(records, last),
        **_grid(records),
    )
    return text, notes
