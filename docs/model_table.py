"""Write the table of models.md from the estimators' signatures."""

import inspect
import re
from pathlib import Path

from outlast.models.registry import MODELS
from outlast.models.regression.estimator import Regression

PAGE = Path(__file__).with_name("models.md")
FIT_ARGUMENTS = {"Strata": "strata", "Weights": "sample_weight", "Clusters": "cluster", "Offset": "offset"}
OUTCOME_FEATURES = {"Delayed entry": "delayed entry", "Intervals": "intervals", "Competing risks": "competing risks"}
OPTIONS = {"Periods": "periods", "Penalties": "penalty", "Spike and slab": "blocks"}


def list_features(estimator_type):
    """Return whether the estimator has each feature, by column heading."""
    sources = (
        (FIT_ARGUMENTS, inspect.signature(estimator_type.fit).parameters),
        (OUTCOME_FEATURES, getattr(estimator_type, "outcome_features", ())),
        (OPTIONS, inspect.signature(estimator_type).parameters),
    )
    return {heading: name in available for names, available in sources for heading, name in names.items()}


def render_page():
    headings = ["Model", *FIT_ARGUMENTS, *OUTCOME_FEATURES, *OPTIONS]
    rows = [headings, ["---"] * len(headings)]
    for spec in MODELS.values():
        if issubclass(estimator_type := spec.import_class(), Regression):
            rows.append([f"`{spec.name}`", *("yes" if has else "" for has in list_features(estimator_type).values())])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?s)(<!-- table -->\n).*?(<!-- end -->)", rf"\1\n{table}\n\2", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(render_page())
