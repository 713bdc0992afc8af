"""Make each joined file a block of the spike-and-slab prior, unless the options say otherwise."""

from collections.abc import Mapping, Sequence

from outlast.cli.estimators import Model
from outlast.data.encoding.syntax import get_column_name, parse_formula
from outlast.inference.config import FitConfig
from outlast.io.parsing.columns import normalize_name


def set_default_blocks(estimator: Model, blocks: Mapping[str, Sequence[str]]) -> None:
    """Pass the covariates among `blocks` to `estimator`, if it takes blocks and has none."""
    options = estimator.get_params()
    if not blocks or "blocks" not in options or options["blocks"] is not None:
        return
    config = FitConfig(penalty=options["penalty"], alpha=options["alpha"], covariance=options["covariance"])
    if not config.allows_spike_slab:
        return
    auxiliary = set(map(normalize_name, options["auxiliary"] or ()))
    members = {
        block: [name for name in names if normalize_name(name) not in auxiliary] for block, names in blocks.items()
    }
    if options["formula"] is not None:
        members = _select_terms(options["formula"], members)
    estimator.set_params(blocks={block: names for block, names in members.items() if names} or None)


def _select_terms(formula: str, members: dict[str, list[str]]) -> dict[str, list[str]]:
    """Keep the columns that are terms of `formula` on their own, and none if it has no intercept."""
    syntax = parse_formula(formula, [name for names in members.values() for name in names])
    terms = {get_column_name(term[0].node) for term in syntax.terms if len(term) == 1 and syntax.intercept}
    return {block: [name for name in names if name in terms] for block, names in members.items()}
