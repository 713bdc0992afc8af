"""Other libraries' models behind one interface: fit(X, y), then risk scores and curves for test rows."""

import numpy as np
import pandas as pd

import outlast as ol

from . import isolated


def to_numeric_matrix(X):
    return pd.get_dummies(X, dtype=float).to_numpy(float)


def predict_with_xgboost(train, y, test, times):
    """Its Cox objective, stopped early on a fifth of the rows, with Breslow's baseline."""
    from xgboost import XGBRegressor

    label = np.where(y.event, 1, -1) * (y.time + 1e-6)
    is_validation = np.arange(len(y)) % 5 == 0
    options = {"learning_rate": 0.03, "max_depth": 3, "subsample": 0.7, "colsample_bytree": 0.7, "min_child_weight": 5}
    model = XGBRegressor(objective="survival:cox", n_estimators=2000, early_stopping_rounds=50, **options)
    validation = train[is_validation], label[is_validation]
    model.fit(train[~is_validation], label[~is_validation], eval_set=[validation], verbose=False)
    train_risk, test_risk = (model.predict(rows, output_margin=True)[:, None] for rows in (train, test))
    return test_risk[:, 0], ol.Cox(correction=None).fit(train_risk, y).predict_survival_function(test_risk, times)


def wrap_isolated(predict):
    """The same interface for a model in `isolated.deep`."""
    return lambda train, y, test, times: isolated.call_function(predict, train, y.time, y.event, test, times)
