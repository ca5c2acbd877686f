"""Private rounds in the services, the site API and the command."""

import numpy as np
import pytest
from crashing import lines
from gaussian import analytic
from studying import COORDINATOR, Study
from support import HELPERS, model, refused
from trial import wait_for

import secagg
from secagg.audit import spending
from secagg.errors import BudgetError, LimitWarning, UsageError
from secagg.federation.file import Federation
from secagg.federation.label import Label
from secagg.roles import AggregatorRole

PRIVACY = {"clip_norm": 1, "noise_multiplier": 2, "budget": 10}
SITE = "federation.toml -i site-1.key"

pytestmark = pytest.mark.system


def private(folder, first=None, *, privacy=(), **options):
    options = {"min_clients": options.get("sites", 3)} | options
    return Study(folder, first, privacy=PRIVACY | dict(privacy), **options)


def charged(study, name="site-1"):
    ledger = spending.ledger_of(study.identities[name], None, study.federation)
    return [Label.parse(charge.label.encode()).number for charge in ledger.charges()]


def test_the_model_gets_the_clipped_mean_and_the_noise(tmp_path, run, caplog):
    size = 50_000
    with private(tmp_path, model(0, size), holders="sites", start=["aggregator"]) as study:
        for name in study.sites:
            study.start(name)
        record = study.play(5, 5, 0.001, degrees=[1, 10, 1000])
        assert caplog.text.count("over 10 times as long as clip_norm") == 2
        values = study.site(0).fetch()["w"]
        assert values.std() == pytest.approx(2 * 1.5**0.5 / 3, rel=0.016)
        assert [site["coefficient"] for site in record["sites"]] == pytest.approx([1 / 3] * 3)
        assert record["change"]["size"] == pytest.approx(np.linalg.norm(values), rel=1e-4)
        assert run(f"verify {SITE} --json")["confirmed"] == [1]


def test_a_site_stops_at_its_own_budget_and_failed_rounds_count(tmp_path, run):
    with private(tmp_path, rounds=5, min_clients=2) as study:
        own = tmp_path / "own.toml"
        own.write_text(study.path.read_text().replace('"site-1"', '"site-1"\nbudget = 3'))
        with secagg.connect(own, identity=tmp_path / "site-1.key") as site:
            rounds = site.rounds()
            assert next(rounds).submit(model(0, 5))
            study.pass_the_deadline(1)
            assert study.ended(1)["outcome"] == "failed"
            assert next(rounds).submit(model(0, 5))
            study.submit("site-2", model(0, 5)), study.submit("site-3", model(0, 5))
            with pytest.raises(BudgetError, match=r"to 3.71, past its budget of 3.*raise budget"):
                next(rounds)
        assert "past its budget" in run("submit own.toml -i site-1.key model.safetensors", 7)
        assert charged(study) == [1, 2]

        known = run("status own.toml -i site-1.key --json")["privacy"]
        assert known["epsilon_so_far"] == pytest.approx(analytic(2, 2))
        assert known["epsilon_in_the_end"] == pytest.approx(analytic(2, 6))
        assert (known["source"], known["rounds_in_budget"]) == ("ledger", 0)
        assert "To end the study there" in run("status own.toml -i site-1.key")
        assert "2.95 so far, by this site's ledger. The" in run("check own.toml -i site-1.key")
        assert "2 rounds more than its ledger" in run(f"status {SITE} --state elsewhere")
        assert "budget of 3 has room for 2 rounds" in run("check own.toml")
        assert "2 so far, by this" in run("status federation.toml -i site-2.key")
        for reader in ("aggregator", "auditor", "holder-1"):
            told = run(f"status federation.toml -i {reader}.key --last 1")
            assert "2.95 so far, by the records, and will be 5.55 after the 4 rounds" in told


def test_a_rollback_gives_nothing_back(tmp_path, run):
    with private(tmp_path, rounds=2) as study:
        study.play(0, 0, 0), study.opened()
        run(f"rollback {COORDINATOR} --to 0")
        for reader in (COORDINATOR, SITE):
            known = run(f"status {reader} --json")["privacy"]
            assert known["epsilon_so_far"] == pytest.approx(analytic(2, 1))
            assert known["epsilon_in_the_end"] == pytest.approx(analytic(2, 3))


def test_a_site_refuses_less_noise_than_its_own_file_has(tmp_path):
    with private(tmp_path) as study:
        own = tmp_path / "own.toml"
        own.write_text(study.path.read_text().replace("multiplier = 2", "multiplier = 3"))
        with (
            secagg.connect(own, identity=tmp_path / "site-1.key") as site,
            refused("policy", "noise_multiplier 2.0.*noise_multiplier 3.0"),
        ):
            next(site.rounds())


def test_deleting_the_section_does_not_lift_the_budget(tmp_path):
    with private(tmp_path, rounds=2) as study:
        rounds = study.opened()
        text = study.path.read_text()
        study.edit(text[text.index("[privacy]") :], "")
        for current in rounds:
            assert current.submit(model(0, 5))
        study.ended(1)
        with pytest.raises(BudgetError, match=r"void their epsilon; restore \[privacy\]"):
            next(study.connect("site-1").rounds())


SECTION = "[privacy]\nclip_norm = 1\nnoise_multiplier = 2\nbudget = 9\n[[auditors]]"


def test_rounds_before_privacy_was_chosen_are_named(tmp_path, run):
    with Study(tmp_path) as study:
        study.play(0, 0, 0)
        study.edit("[[auditors]]", SECTION), study.force(), study.edit("rounds = 1", "rounds = 2")
        wait_for(lambda: study.site(0).status()["round"] == 2)
        study.play(0, 0, 0)
        assert "No epsilon covers round 1, which had no noise" in run(f"status {SITE}")


def test_once_its_file_asks_for_noise_a_site_sends_nothing_without(tmp_path, run):
    """Though a replaced file holds for the open round in all else."""
    with Study(tmp_path) as study:
        joined = next(study.site(1).rounds())
        run(f"fetch {SITE} --next -o next.npz")
        study.edit("[[auditors]]", SECTION)
        assert "the round adds no noise" in run(f"submit {SITE} next.npz --degree 5", 3)
        assert not joined.submit(model(1, 5), degree=5, metrics={"loss": 1})
        assert study.site(1).status()["upload"] is None


def test_a_lowered_budget_holds_even_for_a_round_under_the_replaced_file(tmp_path, run):
    with private(tmp_path) as study:
        run(f"fetch {SITE} --next -o next.npz")
        study.edit("noise_multiplier = 2\nbudget = 10", "noise_multiplier = 9\nbudget = 1")
        assert "past its budget of 1" in run(f"submit {SITE} next.npz", 7)


def test_the_records_never_show_less_than_a_site_has_spent():
    def record(number, name, z, outcome="selected", reason=None):
        site = {"name": name, "outcome": outcome, "reason": reason}
        return {"round": number, "sites": [site], "terms": {"privacy": {"noise_multiplier": z}}}

    records = [
        record(1, "old name", 1),
        record(2, "new name", 1, "absent", "its upload was incomplete"),
        record(3, "new name", 1, "absent", "it sent nothing"),
    ]
    costs = spending.costs_by_round(records, 4, secagg.Privacy(clip_norm=1, noise_multiplier=2))
    assert costs == {1: 1, 2: 2, 3: 2, 4: 2.25}


def test_nothing_of_a_sites_data_leaves_without_noise(tmp_path, run):
    with private(tmp_path) as study:
        first, second, third = study.opened()
        with pytest.raises(UsageError, match="no metrics"):
            first.submit(model(0, 5), metrics={"loss": 1})
        assert charged(study) == []
        assert first.submit(model(0, 5), degree=0)
        with pytest.warns(LimitWarning, match="zero plus noise"):
            assert second.submit(model(np.nan, 5), degree=7)
        with pytest.raises(UsageError, match="shape"):  # whatever the values
            third.submit({"w": np.full(6, 1e200)})
        with pytest.warns(LimitWarning, match="zero plus noise"):
            assert third.submit({"w": np.full(5, 1e200)})  # beyond the model's float32
        assert [site["outcome"] for site in study.ended(1)["sites"]] == ["selected"] * 3
        assert abs(study.level()) < 2
        assert "no metrics" in run(f"evaluate {SITE} --metric loss=1", 2)
        assert study.site("aggregator").status()["ended"] == 1


MOMENTS = ["before charge", "before link", "after link", "after charge", "amid upload"]


def test_a_site_that_is_killed_around_its_upload_is_never_undercharged(tmp_path, monkeypatch):
    """The ledger is read whenever a byte of the site's reaches the aggregator."""
    arrivals, real = [], AggregatorRole.receive

    def receive(self, segment, *, sender):
        if sender == study.identities["site-1"].public:
            arrivals.append((study.services["aggregator"].rounds.current.number, charged(study)))
        return real(self, segment, sender=sender)

    monkeypatch.setattr(AggregatorRole, "receive", receive)
    with private(tmp_path, sites=2, rounds=3, privacy={"budget": 3}) as study:
        plan = [*MOMENTS, "after upload", *MOMENTS[3:]]
        (tmp_path / "site-1.plan").write_text("\n".join(plan))
        with (tmp_path / "log").open("w") as log:
            process = study.spawn(HELPERS / "crashing.py", "site", "site-1", 0.1, stderr=log)
        for number in (1, 2):
            wait_for(lambda number=number: study.site(1).status()["round"] == number)
            assert next(study.site(1).rounds()).submit(model(0, 5))
            assert study.ended(number)["outcome"] == "released"
        assert process.wait(60) == 1
        assert "BudgetError" in (tmp_path / "log").read_text()
        assert lines(tmp_path / "site-1.deaths") == plan
        assert arrivals == [(1, [1])] * 3 + [(2, [1, 2])] * 3
        assert charged(study) == [1, 2]


def test_check_says_what_is_to_come_before_anything_runs(tmp_path, run):
    study = private(tmp_path, sites=5, rounds=50, privacy={"budget": 8})
    told = run("check federation.toml")
    assert "is 2 after one round from a new start, and will be 20.7 after the 50 rounds" in told
    assert "room for 11 rounds" in told
    assert "A noise_multiplier of 4.245 would make it last" in told
    assert "noise of deviation 0.447, which is 1.12 times" in told
    np.savez("trained.npz", **model(3, 5))
    assert run("check federation.toml trained.npz --json")["norm"] == pytest.approx(45**0.5)
    study.edit("min_clients = 5", "min_clients = 2")
    assert "2.2 times the noise that its epsilon needs" in run("check federation.toml")
    study.edit("budget = 8", "budget = 0.0001")
    assert "room for 0 rounds" in run("check federation.toml")
    study.edit("budget = 0.0001", "budget = 8\ndelta = 0.05")
    assert "much among 5 sites" in run("check federation.toml")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("budget = 10", "", r"\[privacy\].*budget"),
        ("budget = 10", "budget = 0", "budget must be"),
        ("budget = 10", 'budget = "10"', "budget.*a number"),
        ("budget = 10", "budget = 10\ndelta = 1e5", "delta must be"),
        ("noise_multiplier", "noise_multipler", "noise_multiplier"),
        ("[round]", '[round]\nrule = "krum(f=0)"', "measures single updates"),
        ("[round]", "[round]\nmax_degree = 50", "stated degrees"),
        ("[round]", "[round]\nclip_norm = 1", r"belongs in \[privacy\]"),
        ("[round]", "[round]\ncolluding = 2", "can be 2 of the sites"),
        ("budget = 10", "budget = 10\ncolluding_clients = 5", "no noise but"),
        ('"site-1"', '"site-1"\nbudget = -1', "budget in site 1"),
        ("[privacy]\nclip_norm = 1\nnoise_multiplier = 2\n", "", "budget"),
    ],
)
def test_a_file_under_which_epsilon_would_not_hold(tmp_path, old, new, reason):
    study = private(tmp_path, sites=5, holders="sites")
    study.edit(old, new)
    with pytest.raises(UsageError, match=reason):
        Federation.load(study.path)


def test_a_sites_budget_needs_the_section(tmp_path):
    study = private(tmp_path)
    text = study.path.read_text().partition("[privacy]")[0]
    study.path.write_text(text.replace('"site-1"', '"site-1"\nbudget = 1'))
    with pytest.raises(UsageError, match=r"no \[privacy\] section"):
        Federation.load(study.path)


def test_the_local_command(run):
    for name in "abc":
        np.savez(name, w=np.zeros(50_000))
    line = "aggregate a.npz b.npz c.npz -o out.npz --min-clients 3 --clip-norm 3"
    assert "both --clip-norm and --noise-multiplier" in run(line, 2)
    line += " --noise-multiplier 2"
    line += " --colluding-clients 2 --delta 1e-7"
    assert run(f"{line} --json")["epsilon"] == pytest.approx(analytic(2, delta=1e-7))
    assert np.load("out.npz")["w"].std() == pytest.approx(6 * 3**0.5 / 3, rel=0.016)
    assert "epsilon is 2.5, at delta 1e-07" in run(line)
