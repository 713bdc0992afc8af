"""The keys and columns of a stored cohort, which no rename in the code may change."""

import json

import pandas as pd
import pytest
from support import ROOT
from synthetic_records import build_cohort_from_table, generate_records

import outlast as ol
from outlast.data.cohort import CohortSettings

FIXTURES = ROOT / "tests" / "fixtures"
FORMAT_3_DEFAULTS = {
    "outcome_options": {}, "index": None, "washout": None, "include": [], "exclude": [], "competing": [],
    "split_dates": None,
}  # fmt: skip


def describe_format(directory):
    manifest = json.loads((directory / "cohort.json").read_text())
    tables = ("rows", "features", "subjects", "vocabulary.parquet")
    columns = [list(pd.read_parquet(directory / name)) for name in tables]
    return manifest["format_version"], list(manifest), list(manifest["settings"]), list(manifest["counts"]), columns


def test_a_new_cohort_with_a_lookback_adds_only_the_keys_of_format_3():
    cohort = build_cohort_from_table(generate_records(), {"lookback": "month"})
    _, keys, setting_keys, count_keys, (row_columns, *columns) = describe_format(FIXTURES / "cohort-format-2")
    expected = 3, keys, [*setting_keys, *FORMAT_3_DEFAULTS], count_keys, [[*row_columns, "cutoff"], *columns]
    assert describe_format(cohort.path) == expected


@pytest.mark.parametrize("version", [1, 2])
def test_stored_settings_are_read_by_key(version):
    stored = ol.ehr.open_cohort(FIXTURES / f"cohort-format-{version}").settings
    settings = CohortSettings.from_dict(dict(reversed(stored.items())))
    assert settings.to_dict() == vars(settings) == stored | {"transform_version": version} | FORMAT_3_DEFAULTS
    with pytest.raises(ol.InputError, match="'grace_period'"):
        CohortSettings.from_dict(stored | {"grace_period": 1})
    del stored["horizon"]
    with pytest.raises(ol.InputError, match="'horizon'"):
        CohortSettings.from_dict(stored)
