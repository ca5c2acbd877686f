"""The report, as headless Chromium shows it."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from studying import Study
from typer.testing import CliRunner

from secagg.cli.app import app
from secagg.report import findings
from secagg.report.charts import Chart

NAMES = [
    '<img src="x" onerror="alert(1)">',
    "Zürich &amp; 病院",
    "</td></table><script>1</script>",
    "{{ 7*7 }}",
    "x" * 100,
]
METRIC = '"><svg onload=alert(1)>'


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Round 3 is bad, 4 fails, and 5 goes back. Site 1 states most of the samples."""
    folder, degrees = tmp_path_factory.mktemp("report"), [900, 100, 100, 100, 100]

    def write(name, page):
        line = [
            "report",
            str(study.path),
            "-i",
            f"{folder}/{name}.key",
            "-o",
            f"{folder}/{page}.html",
        ]
        assert CliRunner().invoke(app, line, catch_exceptions=False).exit_code == 3 * (
            page == "edited"
        )

    options = {
        "names": NAMES,
        "may_reveal": NAMES[4:],
        "bound": 64,
    }  # for the chart to draw
    with Study(folder, sites=5, rounds=9, **options) as study:
        write("aggregator", "empty")
        for step, loss in ((0.1, 3), (0.1, 2), (6.4, 4)):
            study.play(*[step] * 5, metrics=[{"loss": loss, METRIC: 1}] * 5, degrees=degrees)
        study.opened(), study.pass_the_deadline(4), study.ended(4)
        study.opened()
        study.site("aggregator")._aggregator.routes.order_rollback(2)
        study.ended(5), study.play(*[0.1] * 5, metrics=[{"loss": 1}] * 5, degrees=[*degrees[:4], 0])
        for name in ("aggregator", "site-2", "auditor", "holder-1"):
            write(name, name)
        study.store.set_part("records", 2, b"{}")
        write("site-3", "edited")
    return folder


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:  # which turns Chromium's own calls home off
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def shown(reports, browser):
    page, events = browser.new_page(offline=True), []
    page.on(
        "request",
        lambda request: request.url.startswith(reports.as_uri()) or events.append(request),
    )
    for event in ("dialog", "console", "pageerror"):
        page.on(event, lambda what: events.append(what))

    def show(name):
        page.goto((reports / f"{name}.html").as_uri())
        return page

    yield show
    page.close()
    assert events == []


@pytest.mark.system
def test_the_report_draws_the_study_and_names_stay_text(shown):
    page = shown("aggregator")
    assert page.locator("#grid tbody th").all_inner_texts() == NAMES
    assert page.locator("#curves bdi").all_inner_texts() == ["loss", METRIC]
    assert page.locator("script, img, link, a, [onload], [onerror], [src]").count() == 0
    last = page.locator("#grid tbody tr").last.locator("td")
    assert last.all_inner_texts() == list("✓✓✓––✕")
    assert last.last.get_attribute("title") == "rejected: its degree is 0, so it is left out"
    assert "its degree is 0" in page.inner_text("#reasons")

    points = page.locator("#curves figure").first.locator("circle").all()
    first, second, third, sixth = (point.bounding_box() for point in points)
    assert first["x"] < second["x"] < third["x"] < sixth["x"]
    assert third["y"] - second["y"] == pytest.approx(2 * (second["y"] - sixth["y"]), abs=1)
    usual, bad = (page.locator(f'#change [data-round="{n}"]').bounding_box() for n in (2, 3))
    limit = page.locator("#change .limit").bounding_box()
    decade = bad["y"] - (limit["y"] + limit["height"] / 2)  # from 6.4 up to 64
    assert usual["y"] - bad["y"] == pytest.approx(1.806 * decade, abs=2)
    assert (page.locator("#change .jump").count(), page.locator("#times .bar").count()) == (1, 6)

    jump, dominance, undone, failure = page.locator("#notes li").all_inner_texts()
    assert jump.startswith("Round 3 changed the model 64 times")
    assert f"stated sample count of {NAMES[0]} dominates: it has up to 75%" in dominance
    assert (undone, failure[:15]) == ("A rollback has undone round 3.", "Round 4 failed:")
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.system
def test_each_identity_sees_only_what_it_may_know(shown):
    for name, charts in (("aggregator", 4), ("site-2", 4), ("auditor", 4), ("holder-1", 1)):
        page = shown(name)
        assert (
            page.locator("svg").count(),
            "The records verify" in page.inner_text("#audit-log"),
        ) == (
            charts,
            True,
        )
        source = page.content()
        assert ("dominates" in source) == ("a share of" in source) == (name == "aggregator")
        assert ("loss" in source) == (name != "holder-1")


@pytest.mark.system
def test_an_empty_study_and_an_edited_one(shown):
    assert "No round has ended yet" in shown("empty").inner_text("body")
    assert "In round 2: its record is missing" in shown("edited").inner_text("#audit-log")


@pytest.mark.parametrize(
    "values",
    [
        [0],
        [5],
        [0, 0],
        [-1e18, 1e18],
        [1e-30, 1],
        [0.8123456, 0.8123457],
        [-3, -3],
        [0, 1e-29],
        list(range(2000)),
    ],
)
def test_a_chart_holds_any_values(values):
    by_round = dict(enumerate(values, 1))
    charts = [Chart(by_round, len(values))]
    if min(values) >= 0:
        charts += [
            Chart(by_round, len(values), from_zero=True),
            Chart(by_round, len(values), {1: 64}),
        ]
    for chart in charts:
        assert all(chart.top <= chart.y(value) <= chart.bottom for value in values)
        assert 2 <= len({text for _, text in chart.ticks}) == len(chart.ticks) <= 8
        assert 1 <= len(chart.rounds) <= 12


def test_a_rollback_of_a_rollback_brings_its_rounds_back():
    restored = {4: 1, 6: 3, 8: 4}
    records = [
        {
            "round": n,
            "outcome": "rolled back" if n in restored else "released",
            "restored": restored.get(n),
        }
        for n in range(1, 10)
    ]
    assert [findings.undone(records[:n]) for n in (5, 7, 9)] == [{2, 3}, {5}, {2, 3, 5, 7}]


@pytest.mark.parametrize(
    ("degrees", "count"), [([7, 2, 1], 1), ([6, 4, 0], 0), ([4, 1, 1, 1, 1, 1], 0)]
)
def test_a_fixed_sample_count_dominates_for_every_reader(degrees, count):
    sites = [{"name": str(index), "outcome": "selected"} for index in range(len(degrees))]
    record = {
        "round": 1,
        "outcome": "released",
        "terms": {"degrees": degrees, "max_degree": None},
        "sites": sites,
    }
    assert (
        sum("fixed sample count of 0" in note for note in findings.notes([record], set(), {}))
        == count
    )


def test_a_site_that_is_mostly_left_out_is_pointed_out():
    def record(number, outcome):
        return {
            "round": number,
            "outcome": "released",
            "sites": [{"name": "N", "outcome": outcome}],
        }

    records = [
        record(n, x) for n, x in enumerate(["outvoted", "selected", "absent", "rejected"], 1)
    ]
    assert findings.notes(records[:3], set(), {}) == []
    assert findings.notes(records, set(), {}) == ["N has no part in 3 of 4 results."]


@pytest.mark.system
def test_a_private_studys_epsilon_is_drawn_against_its_budget(reports, shown, run):
    """Two rounds of z = 2 have an ε of 2.94, and ten have 7.51."""
    (folder := reports / "private").mkdir()
    privacy = {"clip_norm": 1, "noise_multiplier": 2, "budget": 6}
    with Study(folder, sites=2, rounds=10, privacy=privacy) as study:
        for name, rounds in (("site-1", 0), ("auditor", 2)):
            for _ in range(rounds):
                study.play(0.1, 0.1)
            run(f"report {study.path} -i {folder}/{name}.key -o {folder}/{name}.html")
    assert "0 so far, by this site's ledger" in shown("private/site-1").inner_text("#privacy")
    text = (page := shown("private/auditor")).inner_text("#privacy")
    assert "2.95 so far, by the records, and will be 7.52 after the 8 rounds to come" in text
    assert "the budget runs out first" in text
    first, second = (float(x.get_attribute("cy")) for x in page.locator("#privacy circle").all())
    budget = float(page.locator("#privacy .limit").get_attribute("y1"))
    last = float(page.locator("#privacy .planned").get_attribute("points").split(",")[-1])
    unit = (first - second) / (2.943 - 1.993)
    assert [2.943 + (second - y) / unit for y in (budget, last)] == pytest.approx(
        [6, 7.51], abs=0.06
    )
