import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score

from secagg import stats
from secagg.errors import UsageError

SHAPES = {
    "logits": lambda x: 30 * x,
    "piled up": lambda x: expit(25 * x),
    "single precision": lambda x: expit(25 * x).astype("f4"),
    "ties": np.round,
    "offset": lambda x: 1e9 + x,
    "constant": np.zeros_like,
}


def test_the_area_on_public_tables(transplants, split):
    table, benign = load_breast_cancer(return_X_y=True)
    cases = [(benign[1::step], x) for step in (1, 2, 4) for x in table[1::step, step::9].T]
    for labels, scores in [*cases, (transplants.died, transplants.age)]:
        result = stats.roc(None, split(labels), split(scores))
        assert result.auc == pytest.approx(roc_auc_score(labels, scores), abs=0.002)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("rows", "positives"), [(200, 100), (300, 6), (20_000, 20)])
def test_the_area_of_hard_scores(rng, split, shape, rows, positives):
    labels = rng.permutation(rows) < positives
    scores = SHAPES[shape](rng.normal(size=rows) + labels)
    result = stats.roc(None, split(labels), split(scores))
    assert result.auc == pytest.approx(roc_auc_score(labels, scores), abs=0.002)
    assert (result.calibration is None) == (shape in ("logits", "ties", "offset"))


@pytest.mark.parametrize("rows", [80, 220])
def test_the_usual_error_of_the_area_is_well_within_the_limit(rng, rows):
    labels = np.arange(rows) % 2
    errors = [
        stats.roc(None, [labels], [scores]).auc - roc_auc_score(labels, scores)
        for scores in rng.random((12, rows))
    ]
    assert np.sqrt(np.mean(np.square(errors))) < 0.0009


def test_the_area_of_a_few_positives_at_the_top_of_their_bin():
    scores = np.r_[np.linspace(0, 0.09, 791), 0.6 + np.arange(9) / 1e6]
    assert stats.roc(None, [np.arange(800) >= 795], [scores]).auc == pytest.approx(1, abs=0.002)


def test_the_curve_and_calibration_are_exact_and_have_no_small_cell(rng, split):
    scores = expit(rng.normal(-1, 2, 1000))
    labels = rng.random(1000) < scores
    result = stats.roc(None, split(labels), split(scores))
    assert len(result.curve) > 20
    for rates, rows in [(result.curve.tpr, labels), (result.curve.fpr, ~labels)]:
        counts = (scores[rows] >= result.curve.threshold.to_numpy()[:, None]).sum(axis=1)
        np.testing.assert_allclose(rates, counts / rows.sum())
        assert not set(np.diff(counts)) & {1, 2, 3, 4}
    table = result.calibration
    assert 5 < len(table) <= 10
    assert set(table.low[1:]) <= set(result.curve.threshold)
    bins = pd.DataFrame({"s": scores, "y": labels}).groupby(np.digitize(scores, table.low))
    np.testing.assert_allclose(table[["predicted", "observed"]], bins.mean())
    np.testing.assert_array_equal(table["count"], bins.size())


def test_lists_series_and_tensors(rng):
    import torch

    labels, scores = rng.integers(0, 2, (5, 40)), rng.random((5, 40))
    tensor = torch.tensor(scores, requires_grad=True)
    result = stats.roc(
        None,
        [
            [*labels[0], None],
            pd.Series(labels[1], dtype="boolean"),
            torch.tensor(labels[2]),
            labels[3, :, None],
            labels[4],
            [],
        ],
        [
            [*scores[0], 0.5],
            pd.Series(scores[1], [0] * 40),
            tensor[2, :, None],
            list(tensor[3]),
            scores[4, :, None].tolist(),
            [],
        ],
    )
    assert result.auc == pytest.approx(roc_auc_score(labels.ravel(), scores.ravel()), abs=0.002)
    weighted = result.calibration[["predicted", "observed"]].T @ result.calibration["count"]
    np.testing.assert_allclose(weighted, [scores.sum(), labels.sum()], rtol=1e-12)
    assert (result.nobs, result.dropped) == (200, 1)


@pytest.mark.parametrize(
    ("labels", "scores", "message"),
    [
        ([0, 1], [0.5], "2 labels, but 1 scores"),
        ([0, 1], np.eye(2), "column of the positive one"),
        ([1, 2], [0, 1], "only 0 and 1"),
        ([0, 1], ["a", "b"], "must hold numbers"),
        ([0, 1], [0, np.inf], "infinite"),
        ([1] * 9, range(9), "both labels"),
        ([0] * 9 + [1] * 4, range(13), "one of the two labels has fewer than 5"),
    ],
)
def test_bad_labels_and_scores(labels, scores, message):
    with pytest.raises(UsageError, match=message):
        stats.roc(None, [labels], [scores])
