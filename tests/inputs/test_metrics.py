"""Metrics as people pass them."""

import numpy as np
import torch

from secagg.roles import usable


def test_metrics_as_people_have_them():
    given = {
        " loss ": torch.tensor(0.5, requires_grad=True) * 1,
        "numpy": np.float16([2]),
        "e\u0301": True,
        "count": np.int64(7),
    }
    assert usable(given) == ({"loss": 0.5, "numpy": 2, "é": 1, "count": 7}, [])
    bad = [np.nan, -np.inf, 1e19, 10**400, "0.123", None, [0.123], np.full(2, 0.123), 0.123j]
    for value in [*bad, torch.full((2,), 0.123)]:
        values, [fault] = usable({"good": 1, "bad": value})
        assert (values, "'bad'" in fault, "123" in fault) == ({"good": 1}, True, False)
    for name in ("", 3, "a\x1b", "x" * 65, "good "):
        assert usable({"good": 1, name: 2})[0] == {"good": 1}
    assert len(usable(dict.fromkeys(map(str, range(40)), 1))[0]) == 32
    assert "pass a dict" in usable(0.123)[1][0]
