import json
from dataclasses import asdict

import numpy as np
import pytest

from featmem.learn.metrics import Scores, continual, score


def scores_of(confusion, classes):
    truth, said = np.repeat(np.argwhere(np.ones_like(confusion)), np.ravel(confusion), axis=0).T
    return score(np.eye(len(classes))[said], truth, classes)


def test_rates_of_a_known_confusion_matrix():
    scores = scores_of([[6, 2, 0], [1, 1, 0], [0, 0, 0]], "abc")
    assert scores.confusion == [[6, 2, 0], [1, 1, 0], [0, 0, 0]]
    assert scores.recall == {"a": 0.75, "b": 0.5, "c": None}
    assert (scores.accuracy, scores.balanced_accuracy) == (0.7, 0.625)
    assert scores.majority_baseline == 0.8
    assert scores.class_auroc["c"] is None


def test_findings_are_scored_where_they_are_known():
    probabilities = np.array([[0.9, 0.1], [0.4, 0.6], [0.4, 0.9], [0.1, 0.2]])
    scores = score(probabilities, np.array([[1, 0], [1, 0], [0, -1], [0, -1]]), "ab")
    assert scores.confusion == [[2, 0, 1, 1], [1, 1, 0, 0]]
    assert scores.class_auroc == {"a": 3.5 / 4, "b": None}
    assert scores.accuracy == pytest.approx(4 / 6)
    assert scores.balanced_accuracy == 0.75


def test_no_records_give_no_rates():
    scores = score(np.zeros((0, 2)), np.zeros(0, int), "ab", intervals=True)
    assert (scores.accuracy, scores.auroc, scores.auroc_interval) == (None, None, None)


def test_intervals_resample_patients_not_records():
    rng = np.random.default_rng(0)
    truth = np.arange(200) % 2
    p = 1 / (1 + np.exp(-rng.normal(truth)))
    probabilities = np.column_stack([1 - p, p])
    scores = score(probabilities, truth, "ab", intervals=True)
    low, high = scores.auroc_interval
    assert low < scores.auroc < high
    # Hanley and McNeil's standard error for 100 + 100 records at an AUROC of 0.76 is 0.034.
    assert high - low == pytest.approx(2 * 1.96 * 0.034, rel=0.2)

    copies = np.tile(np.arange(200), 9)
    for patients, ratio in ((copies, 1), (None, 1 / 3)):
        again = score(probabilities[copies], truth[copies], "ab", patients, intervals=True)
        assert np.ptp(again.auroc_interval) == pytest.approx(ratio * (high - low), rel=0.2)
    assert Scores.from_json(json.loads(json.dumps(asdict(scores)))) == scores


def test_acc_forgetting_and_backward_transfer():
    history = [
        scores_of([[4, 1], [1, 4]], "ab"),
        scores_of([[5, 0, 0], [0, 4, 1], [0, 0, 10]], "abc"),
        scores_of([[3, 0, 0, 2], [0, 3, 0, 2], [0, 0, 9, 1], [0, 0, 0, 5]], "abcd"),
    ]
    # The first group's recall goes 0.8, 0.9, 0.6, and the second's 1, 0.9.
    result = continual(history)
    assert result.acc == pytest.approx((0.8 + 0.95 + 0.8) / 3)
    assert result.forgetting == pytest.approx((0 - 0.1 + (0.3 + 0.1) / 2) / 3)
    assert result.backward_transfer == pytest.approx((-0.2 - 0.1) / 2)
    assert continual(history[:1]).backward_transfer is None
