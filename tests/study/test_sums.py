"""A federation of sums."""

from concurrent.futures import ThreadPoolExecutor
from zipfile import ZipFile

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from studying import COORDINATOR, Study
from support import refused
from trial import wait_for

from secagg.audit.models import new_salt
from secagg.errors import RangeError, RoundError, UsageError
from secagg.roles import model_digest

pytestmark = pytest.mark.system
TEMPLATE = {"counts": np.int8([7, 7, 7]), "seen": np.array([True]), "moments": np.float32([7, 7])}


def test_integers_are_exact_and_floats_of_any_size_are_fine(tmp_path, run):
    counts = [np.int64([1, 2**40, -5]), np.int64([0, 2**40 - 1, 0]), np.uint8([0, 200, 1])]
    moments = [np.array([1e12 / 3, 1e-3 / 3]), np.float32([1e6, 1e-3]), np.int32([1, 0])]
    with (
        Study(tmp_path, TEMPLATE, rounds=3, rule="sum", deadline=40) as study,
        ThreadPoolExecutor() as pool,
    ):
        assert "The model fits" in run("check federation.toml")
        with pytest.raises(UsageError, match="no model"):
            next(study.site(0).rounds(dict(TEMPLATE)))
        with pytest.raises(RoundError, match="no sum yet"):
            study.site(0).fetch()
        for number in (1, 2):  # a sum does not go on from the last
            rounds = study.opened()
            assert rounds[0].weights["counts"][0] == number - 1
            updates = [
                {"counts": c, "seen": [True], "moments": m}
                for c, m in zip(counts, moments, strict=True)
            ]
            with pytest.raises(RangeError, match=r"'moments' has a value beyond.*larger units"):
                rounds[0].submit(updates[0] | {"moments": [1e22, 0]})
            with pytest.raises(UsageError, match="convert it to integers"):
                rounds[0].submit(updates[0] | {"counts": np.ones(3)})
            with pytest.raises(UsageError, match="masked"):
                rounds[0].submit(updates[0] | {"moments": np.ma.masked_equal([1.0, -999], -999)})
            assert all(rounds[s].submit(updates[s], metrics={"rows": s}) for s in (0, 1))
            waiting = [pool.submit(study.site(0).fetch), pool.submit(study.site(1).fetch, number)]
            np.savez("mine.npz", **updates[2])
            run("submit federation.toml mine.npz -i site-3.key --metric rows=2")
            assert study.ended(number)["metrics"] == {"rows": 1}
            total, same = (call.result(60) for call in waiting)
            assert total == same
            assert (total["counts"].tolist(), total["seen"].tolist()) == ([1, 2**41 + 199, -4], [3])
            np.testing.assert_allclose(total["moments"], sum(moments), rtol=1e-15)
        assert run("verify federation.toml -i site-1.key --json")["confirmed"] == [1, 2]
        study.opened()[0].submit(updates[0]), study.pass_the_deadline(3), study.ended(3)
        with pytest.raises(RoundError, match="round 3 has no sum"):
            study.site(0).fetch()

        study.edit('rule = "sum"', 'rule = "mean"')
        wait_for(lambda: "a sum is no model" in study.problems())
        study.stop("aggregator")
        with pytest.raises(UsageError, match="between sums and training"):
            study.start("aggregator")


def test_each_value_of_a_large_tensor_is_exact_and_no_record_tells_its_size(tmp_path, rng):
    values = 10.0 ** rng.uniform(-9, 15, (2, 2**14 + 1))
    with Study(tmp_path, {"h": values[0]}, 2, rule="sum") as study:
        for current, own in zip(study.opened(), values, strict=True):
            study.hand_in(current, {"h": own})
        np.testing.assert_allclose(study.site(0).fetch()["h"], values.sum(axis=0), rtol=1e-15)
        assert study.ended(1)["error_bound"] < 1e-300


def test_a_bound_gives_a_tensor_of_floats_another_range(tmp_path):
    template = {"large": np.zeros(1), "small": np.zeros(1)}
    with Study(tmp_path, template, rule="sum", start=()) as study:
        study.edit("[round]", "[round]\nbound = { large = 1e15 }")
        study.start("holder-1"), study.start("aggregator")
        for current in study.opened():
            assert current.submit({"large": [9e14], "small": [1e-3]})
        assert study.ended(1)["warning"] is None
        total = study.site(0).fetch()
        assert [*total["large"], *total["small"]] == pytest.approx([27e14, 3e-3], rel=1e-7)


def test_a_reader_of_the_records_cannot_confirm_a_guess_of_a_sum(tmp_path, run):
    template = {"cases": np.int64([0]), "dose": np.zeros(1)}
    with Study(tmp_path, template, rounds=3, rule="sum", start=()) as study:
        study.edit("[round]", "[round]\nbound = { dose = 100 }")
        study.start("holder-1"), study.start("aggregator")
        for number, dose in ((1, 1.0), (2, 30.0)):
            assert all(each.submit({"cases": [2], "dose": [dose]}) for each in study.opened())
            study.ended(number)
        run(f"rollback {COORDINATOR} --to 1")
        first, second, third = study.site("auditor").records()
        assert first["error_bound"] == second["error_bound"]  # so it does not tell the dose
        assert first["model"] == third["model"]
        assert study.opened()[0].weights["cases"] == [6]
        run("verify federation.toml -i auditor.key --export audit.zip")
        with ZipFile("audit.zip") as archive:
            told = b"".join(map(archive.read, archive.namelist())).decode()
        salt, *release = study.store.get("models/1/model")
        for secret in (salt[-32:], *(model_digest(study.site(0).fetch(n)) for n in (1, 2))):
            assert secret.hex() not in told
        run("verify federation.toml -i site-1.key --export audit.zip")
        assert run("verify federation.toml --bundle audit.zip --json")["models"] == [0, 1, 2, 3]
        for other in ([], [new_salt()]):
            study.store.put("models/1/model", [*other, *release])
            with refused("altered", "not the one on record"):
                study.site(0).fetch(1)


@pytest.mark.long
def test_the_example_equals_numpy_on_a_real_table_and_then_trains():
    import pooled_statistics

    (x, y), (classes, mean, variance, accuracy) = (
        load_breast_cancer(return_X_y=True),
        pooled_statistics.main(),
    )
    assert classes.tolist() == np.bincount(y).tolist()
    np.testing.assert_allclose([mean, variance], [x.mean(axis=0), x.var(axis=0)], rtol=1e-7)
    assert accuracy > 0.97
