"""Private rounds in the services, the site API and the command."""

import numpy as np
import pytest
from crashing import lines
from gaussian import analytic
from studying import COORDINATOR, Study
from support import HELPERS, model, refused
from trial import wait_for

import secagg
from secagg.errors import BudgetError, LimitWarning, UsageError
from secagg.federation import spending
from secagg.federation.file import Federation

PRIVACY = {"clip_norm": 1, "noise_multiplier": 2, "budget": 10}
SITE = "federation.toml -i site-1.key"

pytestmark = pytest.mark.system


def private(folder, first=None, *, privacy=(), **terms):
    terms = {"min_clients": terms.get("sites", 3)} | terms
    return Study(folder, first, privacy=PRIVACY | dict(privacy), **terms)


def charged(study, name="site-1"):
    ledger = spending.ledger_of(study.identities[name], None, study.federation)
    return [int(charge.label.split()[1].rstrip(":")) for charge in ledger.charges()]


def test_the_model_gets_the_clipped_mean_and_the_noise(tmp_path, run):
    size = 50_000
    with private(tmp_path, model(0, size), holders="sites", start=["aggregator"]) as study:
        for name in study.sites:
            study.start(name)
        record = study.play(5, 5, 0.001, degrees=[1, 10, 1000])
        values = study.site(0).fetch()["w"]
        assert values.std() == pytest.approx(2 * 1.5**0.5 / 3, rel=0.016)
        assert [site["coefficient"] for site in record["sites"]] == pytest.approx([1 / 3] * 3)
        assert record["change"]["size"] == pytest.approx(np.linalg.norm(values), rel=1e-4)
        assert run(f"verify {SITE} --json")["confirmed"] == [1]


def test_a_sum_of_counts(tmp_path):
    counts, terms = {"n": np.zeros(2, int)}, {"clip_norm": 5, "noise_multiplier": 0.01}
    with private(tmp_path, counts, rule="sum", privacy=terms | {"budget": 1e4}) as study:
        for current, own in zip(study.opened(), ([30, 40], [1, 0], [9, 9]), strict=True):
            assert current.submit({"n": np.array(own)}, degree=0 if own == [9, 9] else None)
        assert study.site(0).fetch()["n"].tolist() == [4, 4]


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
        assert "budget runs out first" in run("status own.toml -i site-1.key")
        assert "2.95 so far, by this site's ledger" in run("check own.toml -i site-1.key")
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


def test_rounds_before_privacy_was_chosen_are_named(tmp_path, run):
    with Study(tmp_path, rounds=2) as study:
        rounds = study.opened()
        section = "[privacy]\nclip_norm = 1\nnoise_multiplier = 2\nbudget = 9\n"
        study.edit("[[auditors]]", section + "[[auditors]]")
        for current in rounds:
            assert current.submit(model(0, 5), degree=1)
        study.ended(1), study.play(0, 0, 0)
        assert "No epsilon covers round 1, which had no noise" in run(f"status {SITE}")


def test_nothing_of_a_sites_data_leaves_without_noise(tmp_path, run):
    with private(tmp_path) as study:
        first, second, third = study.opened()
        with pytest.raises(UsageError, match="no metrics"):
            first.submit(model(0, 5), metrics={"loss": 1})
        assert charged(study) == []
        assert first.submit(model(0, 5), degree=0)
        with pytest.warns(LimitWarning, match="zero plus noise"):
            assert second.submit(model(np.nan, 5), degree=7)
        assert third.submit({"w": np.full(5, 1e200)})  # beyond the model's float32
        assert [site["outcome"] for site in study.ended(1)["sites"]] == ["selected"] * 3
        assert abs(study.level()) < 2
        assert "no metrics" in run(f"evaluate {SITE} --metric loss=1", 2)
        assert study.site("aggregator").status()["ended"] == 1


MOMENTS = ["before charge", "before link", "after link", "after charge", "amid upload"]


def test_a_site_that_is_killed_around_its_upload_is_never_undercharged(tmp_path, monkeypatch):
    """The ledger is read whenever a byte of the site's reaches the aggregator."""
    arrivals, real = [], secagg.Aggregator.receive

    def receive(self, segment, *, sender):
        if sender == study.identities["site-1"].public:
            arrivals.append((study.services["aggregator"].rounds.current.number, charged(study)))
        return real(self, segment, sender=sender)

    monkeypatch.setattr(secagg.Aggregator, "receive", receive)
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
    assert "epsilon is 2 after one round, and will be 20.7 after the 50 rounds to come" in told
    assert "room for 11 rounds" in told
    assert "A noise_multiplier of 4.245 would make it last" in told
    assert "noise of deviation 0.447, which is 1.12 times" in told
    np.savez("trained.npz", **model(3, 5))
    assert run("check federation.toml trained.npz --json")["norm"] == pytest.approx(45**0.5)
    study.edit("min_clients = 5", "min_clients = 2")
    assert "2.2 times the noise that its epsilon needs" in run("check federation.toml")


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


def test_a_sites_budget_needs_the_section_and_the_section_protocol_2(tmp_path):
    study = private(tmp_path, holders=None)
    with pytest.raises(UsageError, match="privacy needs protocol 2"):
        Federation.load(study.path)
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
    assert "--key-holders" in run(line, 2)
    line += " --key-holders 1 --colluding-clients 2 --delta 1e-7"
    assert run(f"{line} --json")["epsilon"] == pytest.approx(analytic(2, delta=1e-7))
    assert np.load("out.npz")["w"].std() == pytest.approx(6 * 3**0.5 / 3, rel=0.016)
    assert "epsilon is 2.5, at delta 1e-07" in run(line)
