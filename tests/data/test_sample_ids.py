"""No function of X and y matches them by position if their indexes hold different sample ids."""

import numpy as np
import pandas as pd
import pytest

import outlast as ol

_RNG = np.random.default_rng(0)
X = pd.DataFrame(_RNG.normal(size=(40, 2)), [f"s{index}" for index in range(40)], ["a", "b"])
CLINICAL = pd.DataFrame({"time": _RNG.exponential(size=40), "event": np.arange(40) % 3 > 0}, X.index).iloc[::-1]
OUTCOME = ol.Outcome(CLINICAL["time"], CLINICAL["event"])
CALLS = {
    "logistic": lambda: ol.Logistic().fit(X, CLINICAL["event"]),
    "deep": lambda: ol.DeepSurvival().fit(X, OUTCOME),
    "screen": lambda: ol.screen(X, OUTCOME),
    "screen a response": lambda: ol.screen(X, CLINICAL["time"]),
    "score": lambda: ol.Cox(correction=None).fit(X, OUTCOME[::-1]).score(X, OUTCOME),
    "evaluate": lambda: ol.evaluate(ol.Cox(), X, OUTCOME),
    "compare": lambda: ol.compare({"linear": ol.Linear()}, X, CLINICAL["time"]),
}


@pytest.mark.parametrize("name", CALLS)
def test_ids_in_another_order_are_rejected(name):
    with pytest.raises(ol.InputError, match="same ids in another order"):
        CALLS[name]()
