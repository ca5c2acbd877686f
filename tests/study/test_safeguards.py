"""The rules on cohorts, sample counts and repeats, as the users of real services meet them."""

import numpy as np
import pytest
from studying import COORDINATOR, Study
from support import model, refused
from trial import wait_for

from secagg import connect
from secagg.errors import MessageError
from secagg.protocol.messages.shares import ShareCommitment

pytestmark = pytest.mark.system
CONSORTIUM = [12000, 3000, 800, 250, 40]
DOMINATED = [50000, 400, 300, 200]
IN_THE_FILE = "in every party's federation file"


def outcomes(record):
    return [site["outcome"] for site in record["sites"]]


def restart(study):
    for name in (*study.holders, "aggregator"):
        study.stop(name)
        study.start(name)


def edit_while_paused(study, run, line):
    """Add a line to [round], and end the open round, which has opened without it."""
    number = study.opened()[0].number
    run(f"pause {COORDINATOR}"), study.pass_the_deadline(number), study.ended(number)
    study.edit("[round]", f"[round]\n{line}"), study.force()
    run(f"resume {COORDINATOR}")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("rule", "are_fixed"),
    [
        ("mean", False),
        ("geometric-median", True),
        pytest.param("mean", True, marks=pytest.mark.long),
        pytest.param("geometric-median", False, marks=pytest.mark.long),
    ],
)
def test_an_ordinary_consortium_notices_nothing(tmp_path, run, rng, rule, are_fixed):
    study = Study(tmp_path, model(0, 200), 5, rounds=9, holders="sites", rule=rule)
    for name, count in zip(study.sites, CONSORTIUM if are_fixed else (), strict=False):
        study.edit(f'name = "{name}"', f'name = "{name}"\ndegree = {count}')
    direction = rng.normal(size=200)
    with study:
        for _ in range(3):
            steps = direction + 0.5 * rng.normal(size=(5, 200))
            metrics = [{"loss": 1 + site} for site in range(5)]
            record = study.play(*steps, degrees=CONSORTIUM, metrics=metrics)
            assert (record["outcome"], outcomes(record)) == ("released", ["selected"] * 5)
            loss = np.average(range(1, 6), weights=CONSORTIUM)
            assert record["metrics"] == {"loss": pytest.approx(loss, rel=1e-2)}
            shares = [site["coefficient"] for site in record["sites"]]
            if rule == "mean":
                assert shares == pytest.approx(np.divide(CONSORTIUM, sum(CONSORTIUM)))
            np.testing.assert_allclose(study.site(0).fetch()["w"], shares @ steps, atol=1e-3)
            assert "needs the same sites" in run(f"rollback {COORDINATOR} --to 0")
        assert run("verify federation.toml -i auditor.key --json")["confirmed"] == [1, 3, 5]


def test_a_16_bit_site_blurs_its_update_in_a_wider_federation(tmp_path):
    with Study(tmp_path, model(0, 2000), 3) as study:
        for name, count in zip(study.sites, (40, 30, 20), strict=True):
            study.submit(name, {"w": np.full(2000, 0.75, np.float16)}, degree=count)
        noise = study.result(1)["w"] - 0.75
    assert noise.std() == pytest.approx(2.0**-11 * (29 / 81 / 12) ** 0.5, rel=0.1)


def test_five_like_sites_go_on_when_one_is_absent(tmp_path):
    with Study(tmp_path, sites=5, rounds=2, holders="sites", grace=1) as study:
        study.play(1, 1, 1, 1, 1), study.opened()
        study.site(4).close(), study.stop("site-5")  # and with it, its key holder
        for name, step in zip(study.sites, (1, 2, 3, 6), strict=False):
            assert next(study.site(name).rounds()).submit(model(1 + step, 5), degree=99 + step)
        study.pass_the_deadline(2)
        assert outcomes(study.ended(2)) == ["selected"] * 4 + ["absent"]
        assert study.level() == pytest.approx(
            1 + np.average([1, 2, 3, 6], weights=[100, 101, 102, 105]), abs=1e-4
        )


def test_a_round_without_one_site_after_a_rollback_needs_may_reveal(tmp_path, run):
    with Study(tmp_path, sites=5, rounds=2, holders=3) as study:
        study.play(1, 2, 3, 4, 30), run(f"rollback {COORDINATOR} --to 0")
        for _ in range(2):
            record = study.play(1, 2, 3, 4, None)
            assert (record["outcome"], study.level()) == ("failed", 0)
            assert "'site-5'" in record["reason"]
            assert f"may_reveal {IN_THE_FILE}" in record["reason"]
            assert "may_reveal" not in record["terms"]
            restart(study)
        edit_while_paused(study, run, 'may_reveal = ["site-5"]')
        record = study.play(1, 2, 3, 4, None)
        assert study.level() == pytest.approx(2.5, abs=1e-4)
        assert record["terms"]["may_reveal"] == [study.identities["site-5"].public.hex()]
        assert run("verify federation.toml -i auditor.key --json")["confirmed"] == [
            1,
            record["round"],
        ]


def test_a_robust_rule_drops_the_site_that_spoiled_the_undone_round_by_may_reveal(
    tmp_path, run, rng
):
    def steps():
        return (1 + 0.3 * rng.normal(size=(5, 50))) * np.array([[1], [1], [1], [1], [-20]])

    with Study(tmp_path, model(0, 50), 5, rounds=2, holders=3, rule="mean") as study:
        study.play(*steps()), study.opened()
        run(f"pause {COORDINATOR}"), study.edit('"mean"', '"geometric-median"'), study.force()
        run(f"rollback {COORDINATOR} --to 0"), run(f"resume {COORDINATOR}")
        assert "may_reveal" in study.play(*steps())["reason"]
        edit_while_paused(study, run, 'may_reveal = ["site-5"]')
        assert outcomes(study.play(*steps())) == ["selected"] * 4 + ["outvoted"]
        assert study.level() == pytest.approx(1, abs=0.1)


def test_a_larger_federation_finds_a_cohort_by_itself(tmp_path):
    with Study(tmp_path, sites=7, rounds=2) as study:
        steps = np.arange(7.0) ** 2
        study.play(*steps), study.site("aggregator")._aggregator.routes.order_rollback(0)
        study.ended(2)
        record = study.play(*steps[:6], None)
        assert sorted(outcomes(record)) == ["absent"] + ["rejected"] * 2 + ["selected"] * 4
        assert all(site["reason"] for site in record["sites"] if site["outcome"] == "rejected")
        selected = np.equal(outcomes(record), "selected")
        assert study.level() == pytest.approx(steps[selected].mean(), abs=1e-4)


def test_a_round_that_failed_before_its_sum_can_be_repeated_with_other_sites(tmp_path):
    with Study(tmp_path, sites=4) as study:
        assert study.play(1, 2, None, None)["outcome"] == "failed"
        assert study.play(1, 2, 3, 4, degrees=DOMINATED)["outcome"] == "failed"
        study.play(None, 2, 3, 7)
        assert study.level() == pytest.approx(4, abs=1e-4)


def test_a_dominant_site_fails_the_round_unless_every_file_allows_it(tmp_path, run):
    with Study(tmp_path, sites=4, holders="sites") as study:
        record = study.play(1, 2, 3, 4, degrees=DOMINATED)
        assert (record["outcome"], study.level()) == ("failed", 0)
        assert "site 'site-1'" in record["reason"]
        assert f"allow_dominance {IN_THE_FILE}" in record["reason"]
        (own := tmp_path / "own.toml").write_text(study.path.read_text())
        edit_while_paused(study, run, "allow_dominance = true")
        with (
            connect(own, identity=study.identities["site-2"]) as site,
            refused("policy", "dominate.*get the consortium's current file"),
        ):
            next(site.rounds())
        record = study.play(1, 2, 3, 4, degrees=DOMINATED)
        expected = np.average([1, 2, 3, 4], weights=DOMINATED)
        assert study.level() == pytest.approx(expected, abs=1e-4)
        assert record["terms"]["allow_dominance"]
        assert run("verify federation.toml -i auditor.key --json")["verified"]


def test_a_key_holder_that_cannot_open_a_share_is_named_and_no_site_is_lost(
    tmp_path, run, monkeypatch, caplog
):
    real = ShareCommitment.open

    def faulty(commitment, opening, holder, *rest):
        if (holder, commitment.degree) == (1, 200):
            raise MessageError("malformed", "a fault")
        return real(commitment, opening, holder, *rest)

    monkeypatch.setattr(ShareCommitment, "open", faulty)
    with Study(tmp_path, sites=4, holders=4) as study:
        record = study.play(1, 2, 3, 4, degrees=[100, 100, 200, 100])
        assert outcomes(record) == ["selected"] * 4
        [holder] = record["excluded"]
        assert holder["name"] == "holder-2"
        assert holder["reason"].endswith("could not open the key share of site 'site-3'")
        wait_for(lambda: "key holder 'holder-2': excluded" in caplog.text)
        for command in ("status", "report -o report.html"):
            told = run(f"{command} federation.toml -i auditor.key")
            assert f"went on without key holder holder-2: {holder['reason']}" in told


@pytest.mark.parametrize("line", ["allow_dominance = true", 'may_reveal = ["site-1"]'])
def test_a_key_holder_serves_no_waiver_that_its_own_file_lacks(tmp_path, line):
    with Study(tmp_path, start=()) as study:
        strict = study.path.read_text()
        study.edit("[round]", f"[round]\n{line}")
        study.start("aggregator")
        study.path = tmp_path / "own.toml"
        study.path.write_text(strict)
        worker = study.start("holder-1")
        assert line.split()[0] in wait_for(lambda: worker.problem)
        assert study.services["aggregator"].rounds.current is None
