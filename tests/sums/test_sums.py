"""`site.sum` in a running federation."""

import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from apart import in_background
from studying import COORDINATOR, Study
from support import ROOT, model, refused
from trial import wait_for

import secagg
from secagg.errors import BudgetError, MessageError, MismatchError, RoundError, UsageError
from secagg.modelfiles import modelfile
from secagg.net.server import sum_calls
from secagg.net.server import sums as server
from secagg.net.site.routes import AggregatorRoutes
from secagg.protocol.messages.proposal import topic_of
from secagg.roles import AggregatorRole, ClientRole, Rosters, scheme_for
from secagg.sums.description import Description
from secagg.sums.summand import Summand
from secagg.weights import Weights

pytestmark = pytest.mark.system


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    for module in ("secagg.net.http.changes", "secagg.net.server.sum_routes"):
        monkeypatch.setattr(f"{module}.HOLD_SECONDS", 0.2)


def sums_of(study):
    return study.services["aggregator"].sums


def outcomes(study):
    return [(r["sum"]["name"], r["outcome"]) for r in sums_of(study).history.records(1, 99, ())]


def pretend(study, name, *sites, clip_norm=None):
    """These sites ask for the sum of a number, and never send."""
    for index in sites:
        asked = Summand(1, name, clip_norm).description
        sums_of(study).calls.note(study.federation.roster[index], "pretended", asked).heard += 999


def remove(study, name):
    """Take a site out of the file that all parties share."""
    study.edit(
        f'[[sites]]\nname = "{name}"\nidentity = "{study.identities[name].public.hex()}"', ""
    )
    study.sites = [each for each in study.sites if each != name]


def settled(study):
    """Wait until every party has taken up the file as it is."""
    wanted = study.federation

    def is_settled():
        statuses = [study.site(name).status() for name in study.sites]
        return statuses and study.services["aggregator"]._file.latest == wanted

    wait_for(is_settled)


def waive(study, name):
    study.edit("[round]", f'[round]\nmay_reveal_sums = ["{study.identities[name].public.hex()}"]')
    settled(study)


def test_sums_run_before_between_and_after_the_rounds(tmp_path, run):
    def script(site, index):
        totals, numbers, weights = [site.sum(index, name="before")], [], {}
        for current in site.rounds(weights):
            totals.append(site.sum(10 * index, name=f"in round {current.number}"))
            assert current.submit({"w": weights["w"] + index}, degree=1)
            totals.append(site.sum(float(weights["w"][0]), name=f"after round {current.number}"))
            numbers.append(current.number)
        return [*totals, site.sum(float(weights["w"][0]), name="after")], numbers

    with Study(tmp_path, rounds=2, holders="sites", start=["aggregator"]) as study:
        assert study.each(script) == [([3, 30, 0, 30, 3, 6], [1, 2])] * 3
        verdict = run("verify federation.toml -i auditor.key --json")
        assert (verdict["confirmed"], verdict["confirmed_sums"]) == ([1, 2], [1, 2, 3, 4, 5, 6])
        wait_for(lambda: not any(study.site(n)._worker._sum.role for n in range(3)))  # no key stays


def test_a_federation_needs_no_model_and_can_get_one_later(tmp_path, run):
    with Study(tmp_path, False) as study:
        assert study.sum(1, 2, 3) == [6] * 3
        site = study.site(0)
        for call in (lambda: next(site.rounds()), lambda: site.evaluate({"a": 1}, degree=1)):
            with pytest.raises(UsageError, match="no model to train"):
                call()
        assert "has no model" in run("fetch federation.toml -i site-1.key -o w.npz", 2)
        assert "has no model" in run("fetch federation.toml -i site-1.key -o w.npz --round 0", 4)
        assert "has no model" in run(f"rollback {COORDINATOR} --to 0", 4)
        assert "no model" in run(f"status {COORDINATOR}")
        study.stop("aggregator"), study.start("aggregator")
        study.edit("rounds = 1", 'rounds = 1\nmodel = "later.npz"')
        wait_for(lambda: "later.npz" in study.problems())
        assert study.sum(1, 1, 1, name="meanwhile") == [3] * 3
        modelfile.write(tmp_path / "later.npz", Weights(model(1, 5)))
        wait_for(lambda: site.status()["round"])
        study.stop("aggregator"), study.start("aggregator")
        assert (study.play(1, 2, 3)["round"], study.level()) == (1, 3)


def test_a_name_stands_for_one_sum_for_good(tmp_path):
    with Study(tmp_path, False) as study:
        assert study.sum(0.1, 0.25, 4) == [4.35] * 3
        study.stop("aggregator"), study.start("aggregator")
        again = study.connect("site-1")
        assert again.sum(np.nextafter(0.1, 1), name="total") == 4.35  # no other site is asking
        for other in (0.2, [0.1]):
            with pytest.raises(UsageError, match=r"other values into the sum 'total'.*new name="):
                again.sum(other, name="total")
        assert outcomes(study) == [("total", "released")]
        with mock.patch.dict(sums_of(study).history.done, clear=True):  # it forgets on purpose
            with pytest.raises(UsageError, match="other values"):
                again.sum(0.2, name="total")
            assert study.sum(np.nextafter(0.1, 1), 0.25, 4) == [4.35] * 3
        [path] = tmp_path.glob("site-1.state/*/sums/values/[0-9a-f]*")
        assert np.float64(0.1).tobytes() not in path.read_bytes()
        path.write_bytes(path.read_bytes()[:-1])
        assert "is damaged; restore" in str(study.each(lambda s, _: s.sum(0.1, name="total"), [0]))


def test_sites_that_ask_for_different_sums_are_told_who_asked_for_what(tmp_path, monkeypatch):
    monkeypatch.setattr(sum_calls, "SKEW", 999)
    with Study(tmp_path, False) as study:
        for error in study.each(lambda site, n: site.sum(1, name=["size", "rows"][n == 1])):
            assert isinstance(error, MismatchError)
            assert "'site-1', 'site-3' for 'size'; 'site-2' for 'rows'; run the same" in str(error)
        monkeypatch.setattr(sum_calls, "SKEW", 0)  # the third site does not come
        for error in study.each(lambda site, n: site.sum([1] * (n + 1), name="size"), [0, 1]):
            assert "'site-1' for 'size' (shape (1,)); 'site-2' for 'size' (shape (2,))" in str(
                error
            )
        assert (study.sum(1, 2, 3, name="size"), outcomes(study)) == (
            [6] * 3,
            [("size", "released")],
        )


def test_the_call_of_a_script_that_has_been_stopped_causes_no_error(tmp_path, caplog, run):
    stale = Summand(1, "of an earlier script", None).description.to_bytes()
    caplog.set_level(logging.INFO, "secagg")
    patient = mock.patch.object(sum_calls, "LAPSE", 999)
    with Study(tmp_path, False) as study, ThreadPoolExecutor() as pool, patient:
        study.site(2)._aggregator.routes.call_sum("stale", stale)
        waiting = [pool.submit(study.site(n).sum, n, name="total") for n in (0, 1)]
        try:
            wait_for(lambda: len(sums_of(study).calls.waiting(study.federation.roster, ())) == 3)
            sums_of(study)._agreed(study.federation)
            sums_of(study).calls._calls[study.federation.roster[2]].heard -= 999
            wait_for(lambda: "'total' is not done: it waits for 'site-3'" in caplog.text)
            assert "'total' waits for 'site-3'" in run(f"status {COORDINATOR}")
        finally:
            assert study.site(2).sum(2, name="total") == 3
        assert [each.result(60) for each in waiting] == [3, 3]


@pytest.mark.parametrize("reason", ["withdrew", "sent nothing before the deadline"])
def test_a_sum_needs_every_site_and_waits_for_one_that_stops(tmp_path, reason):
    def send(routes, number, segment):
        if routes is study.site(2)._aggregator.routes and number == 1:
            wait_for(lambda: sums_of(study).current.awaited == ["site-3"])
            if reason != "withdrew":
                sums_of(study).current.since -= 3600
                sums_of(study).wake.set()
                wait_for(lambda: outcomes(study))
            raise UsageError("the site stops")
        real(routes, number, segment)

    def script(site, index):
        if index == 2:
            with pytest.raises(UsageError, match="stops"):
                site.sum(index, name="total")
            wait_for(lambda: outcomes(study))
        return site.sum(index, name="total")

    real = AggregatorRoutes.send_sum_segment
    with (
        Study(tmp_path, False, min_clients=2) as study,
        mock.patch.object(AggregatorRoutes, "send_sum_segment", send),
    ):
        assert study.each(script) == [3] * 3
        first, *_, last = sums_of(study).history.records(1, 9, ())
        assert (first["reason"], last["outcome"]) == (f"'site-3' {reason}", "released")


def test_a_fault_at_the_aggregator_ends_the_calls_and_the_sum_can_be_tried_again(tmp_path):
    with Study(tmp_path, False) as study:
        sums_of(study)._stop.wait = lambda _: None
        with mock.patch.object(AggregatorRole, "release", side_effect=OSError("the disk is full")):
            assert all(
                "'total' has failed: the aggregator has a" in str(x) for x in study.sum(1, 2, 3)
            )
        assert study.sum(1, 2, 3) == [6] * 3
        assert outcomes(study) == [("total", "failed"), ("total", "released")]


@pytest.mark.parametrize(
    "fault",
    ["fewer sites", "a stranger", "lower min_clients", "a waiver", "another name", "another topic"],
)
def test_a_site_sends_nothing_to_a_sum_on_other_terms(tmp_path, fault):
    def role(identity, configuration, scheme, committee, roster, plan, **options):
        federation, description = study.federation, Summand(1, "total", None).description
        if fault == "fewer sites":
            federation = replace(federation, sites=federation.sites[:3])
        if fault == "a stranger":
            other = replace(federation.sites[3], identity=secagg.Identity.generate().public)
            federation = replace(federation, sites=(*federation.sites[:3], other))
        changes = {
            "lower min_clients": {"min_clients": 3},
            "a waiver": {"may_reveal": roster[-1:]},
        }
        configuration = replace(description.configuration(federation), **changes.get(fault, {}))
        with mock.patch.object(Description, "configuration", return_value=configuration):
            scheme = description.scheme(federation)
        plan = bytes(range(32)) if fault == "another name" else plan
        own = identity, configuration, scheme, committee, federation.roster
        with mock.patch("secagg.roles.aggregator.role.topic_of", wraps=topic_of) as topic:
            if fault == "another topic":
                topic.return_value = bytes(range(32))
            return AggregatorRole(*own, plan=plan, **options)

    with Study(tmp_path, False, 4, min_clients=3) as study:
        sums_of(study).calls.has_called = lambda _: True
        lax = mock.patch("secagg.roles.holder_configuration.agreement")
        with mock.patch.object(server, "AggregatorRole", role), lax:
            pretend(study, "total", 1, 2, 3)
            [error] = study.each(lambda site, _: site.sum(1, name="total"), [0])
        assert isinstance(error, MessageError | MismatchError)
        assert not list(tmp_path.glob("site-1.state/*/sums/values/*"))


def test_a_newcomer_gets_the_sums_that_are_done_and_no_other_sum_exposes_it(tmp_path, caplog):
    with Study(tmp_path, False) as study:
        assert study.sum(10, 20, 30, name="rows") == [60] * 3
        study.add_site(), settled(study)
        assert study.site(3).sum(7, name="rows") == 60
        assert "'rows' is from before this site joined, and lacks its values" in caplog.text
        with pytest.raises(MismatchError, match=r"'rows' is done.*'site-4' for 'rows' \(shape"):
            study.site(3).sum([7, 7], name="rows")
        shutil.rmtree(study.store.folder / "rosters")  # as an earlier release has left it
        with mock.patch.object(ClientRole, "upload") as uploads:
            for error in study.sum(11, 22, 33, 7, name="other"):
                assert re.search(
                    r"of 'site-4'; nothing is sent; .*may_reveal_sums.*accept", str(error)
                )
        assert (uploads.called, outcomes(study)) == (False, [("rows", "released")])
        waive(study, "site-4")
        assert study.sum(1, 2, 3, 4, name="other") == [10] * 4


def test_a_sum_that_relies_on_a_waiver_waits_for_every_key_holder(tmp_path):
    with Study(tmp_path, False, 4, holders=4, grace=0.01) as study:
        study.sum(1, 2, 3, 4), remove(study, "site-4"), waive(study, "site-4")
        study.stop("holder-4")
        waiting = in_background(lambda: study.sum(1, 2, 3, name="other"))
        wait_for(lambda: waiting.done() or "holder-4" in (sums_of(study).problem or ""))
        study.start("holder-4")
        assert waiting.result(60) == [6] * 3


def test_sums_that_must_fit_each_other_are_refused_once_the_sites_have_changed(tmp_path):
    with Study(tmp_path, False, 4) as study:
        with pytest.raises(UsageError, match="has not made the sum 'rows'"):
            study.site(0).sum(1, name="total", same_sites_as="rows")
        study.sum(1, 2, 3, 4, name="rows")
        assert study.sum(5, 6, 7, 8, name="total", same_sites_as="rows") == [26] * 4
        remove(study, "site-4"), waive(study, "site-4")
        assert study.site(0).sum(5, name="total", same_sites_as="rows") == 26
        with pytest.raises(RoundError, match="joined or left before the sum 'squares'"):
            study.site(0).sum(25, name="squares", same_sites_as="rows")  # while it waits alone
        pretend(study, "squares", 1, 2)
        with (
            mock.patch("secagg.net.server.sum_routes.HOLD_SECONDS", 60),  # until the sum is open
            pytest.raises(RoundError, match="joined or left"),
        ):
            study.site(0).sum(25, name="squares", same_sites_as="rows")
        assert len(list(tmp_path.glob("site-1.state/*/sums/values/[0-9a-f]*"))) == 2


def test_no_sum_follows_one_with_one_more_site_whatever_the_aggregator_does(tmp_path):
    with Study(tmp_path, False, 4) as study:
        assert study.sum(1, 2, 3, 4) == [10] * 4
        remove(study, "site-4"), settled(study)
        sums_of(study).history.rosters = frozenset  # the aggregator pretends to know of no sum
        with mock.patch.object(Rosters, "enter"):  # the key holders refuse by themselves
            errors = study.sum(5, 6, 7, name="other")
        assert all(re.search("summed before.*may_reveal_sums", str(error)) for error in errors)
        # So does a site, since new key holders would remember nothing.
        shutil.rmtree(next(tmp_path.glob("holder-1.state/*-sums/*")))
        pretend(study, "third", 1, 2)
        leaver = study.identities["site-4"].public.hex()
        with (
            mock.patch.object(ClientRole, "upload", side_effect=AssertionError("it sends")),
            pytest.raises(RoundError, match=f"totals of {leaver}; nothing is sent"),
        ):
            study.site(0).sum(8, name="third")


def test_a_sum_that_has_opened_and_failed_counts_at_every_party(tmp_path):
    with Study(tmp_path, False) as study:
        sums_of(study)._stop.wait = lambda _: None
        with mock.patch.object(AggregatorRole, "release", side_effect=OSError("the disk is full")):
            study.sum(1, 2, 3)
        study.add_site(), settled(study)
        assert all("totals of 'site-4'" in str(error) for error in study.sum(1, 2, 3, 4))


def test_only_sites_take_part_and_get_results(tmp_path):
    with Study(tmp_path, False) as study:
        study.sum(1, 2, 3)
        with pytest.raises(UsageError, match="not among the federation's sites"):
            study.site("aggregator").sum(1, name="total")
        for name in ("holder-1", "auditor"):
            routes = study.site(name)._aggregator.routes
            assert routes.sum_records(1, 1)[0]["sum"]["name"] == "total"
            with refused("policy"):
                routes.sum_result(1)
            with refused("policy"):
                routes.call_sum("call", Summand(1, "total", None).description.to_bytes())
        with refused("malformed", "not JSON"):
            study.site(0)._aggregator.routes.call_sum("call", b"{")


PRIVACY = {"clip_norm": 1, "noise_multiplier": 2, "budget": 3.5}


def test_a_private_federation_releases_no_sum_without_noise(tmp_path, run, caplog):
    size = 5000
    with Study(tmp_path, False, privacy=PRIVACY, min_clients=3) as study:
        for error in study.sum(1, 2, 3):
            assert (type(error), error.option) == (UsageError, "clip_norm")
            assert "has [privacy], so a sum gets noise" in str(error)
        values = [np.full(size, count) for count in (100, 10**6, np.nan)]
        total, same, _ = study.sum(*values, clip_norm=200 * size**0.5)
        assert "has NaN or a huge value, so this site adds zero" in caplog.text
        deviation = 2 * 200 * size**0.5 * (3 / 2) ** 0.5  # two sites' shares make the whole noise
        assert total.tolist() == same.tolist()
        assert total.std() == pytest.approx(deviation, rel=0.07)
        assert study.sum(*values, clip_norm=200 * size**0.5)[0].tolist() == total.tolist()
        once = study.federation.configuration.privacy.epsilon()
        for reader in ("site-1", "auditor"):
            privacy = run(f"status federation.toml -i {reader}.key --json")["privacy"]
            assert (privacy["epsilon_so_far"], privacy["rounds_not_in_ledger"]) == (once, 0)
        assert type(study.sum(1, 2, 3, name="second", clip_norm=5)[0]) is float
        errors = study.sum(1, 2, 3, name="third", clip_norm=5)
        assert [type(error) for error in errors] == [BudgetError] * 3
        assert len(outcomes(study)) == 2  # no site has asked, so none has sent in vain


def test_one_call_is_charged_once_however_often_the_aggregator_starts_the_sum_again(tmp_path):
    def receive(role, segment, sender):
        if is_whole := real(role, segment, sender=sender):
            sums_of(study).current.since -= 3600  # so this try ends, and the next one opens
        return is_whole

    real = AggregatorRole.receive
    with Study(tmp_path, False, privacy=PRIVACY, min_clients=3) as study:
        pretend(study, "total", 1, 2, clip_norm=5)
        with (
            mock.patch.object(AggregatorRole, "receive", receive),
            pytest.raises(RoundError, match="another would spend more"),
        ):
            study.site(0).sum(1, name="total", clip_norm=5)
        assert len(list(tmp_path.glob("site-1.state/*-ledger/[0-9]"))) == 1


def test_a_site_whose_file_becomes_private_while_it_waits_sends_nothing(tmp_path):
    def announcement(routes, number):
        signed = real(routes, number)
        if routes is site._aggregator.routes:
            privacy = "".join(f"{key} = {value}\n" for key, value in PRIVACY.items())
            own.write_text(f"{own.read_text()}\n[privacy]\n{privacy}")
        return signed

    real, own = AggregatorRoutes.sum_announcement, tmp_path / "own.toml"
    with Study(tmp_path, False) as study:
        own.write_text(study.path.read_text())
        pretend(study, "total", 1, 2)
        with (
            secagg.connect(own, identity=tmp_path / "site-1.key") as site,
            mock.patch.object(AggregatorRoutes, "sum_announcement", announcement),
            pytest.raises(UsageError, match=r"file has \[privacy\]"),
        ):
            site.sum(1, name="total")


def test_a_private_sum_clips_each_site_as_one_vector(tmp_path):
    privacy = {"clip_norm": 1, "noise_multiplier": 0.01, "budget": 1e5}
    with Study(tmp_path, False, privacy=privacy, min_clients=3) as study:
        total, *_ = study.sum(
            *({"a": a, "b": b} for a, b in ((30, 40), (1, 0), (0, 0))), clip_norm=5
        )
        assert total == pytest.approx({"a": 4, "b": 4}, abs=0.45)


def test_a_site_refuses_a_private_sum_that_the_aggregator_opens_without_noise(tmp_path):
    def role(identity, configuration, scheme, *others, **options):
        bare = replace(configuration, privacy=None)
        scheme = scheme_for(bare, scheme.parameters.layout, 3, None)
        return AggregatorRole(identity, bare, scheme, *others, **options)

    with Study(tmp_path, False, privacy=PRIVACY, min_clients=3) as study:
        pretend(study, "total", 1, 2, clip_norm=5)
        with mock.patch.object(server, "AggregatorRole", role), refused("policy", "noise|privacy"):
            study.site(0).sum(1, name="total", clip_norm=5)


def test_the_guides_script_prints_what_the_guide_says(tmp_path, monkeypatch):
    def run_site(number):
        exec(script.replace("sys.argv[1]", str(number)), {"print": lambda *x: printed.append(x)})

    guide, printed = (ROOT / "docs/guides/sums.md").read_text("utf-8"), []
    script, promised = re.findall(r"(?s)```(?:python|text)\n(.*?)\n```", guide)[:2]
    (tmp_path / "trial").mkdir(), monkeypatch.chdir(tmp_path)
    with Study(tmp_path / "trial", False), ThreadPoolExecutor(3) as pool:
        list(pool.map(run_site, (1, 2, 3), timeout=90))
    assert [" ".join(map(str, line)) for line in printed] == [promised] * 3


def test_clip_norm_without_privacy_is_refused(tmp_path):
    with Study(tmp_path, False) as study, pytest.raises(UsageError, match="get no noise"):
        study.site(0).sum(1, name="total", clip_norm=5)
