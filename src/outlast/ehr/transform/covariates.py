"""Lookup tables that tell the engine which covariate each distinct code gives, and which codes have a role."""

from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa

from outlast.ehr.codes import assign_covariate_names, unpack_codes
from outlast.ehr.records import Records
from outlast.io.notes import Note, NoteTemplate
from outlast.numerics.arrays import Mask

IS_VITAL_STATUS = "(code LIKE 'MEDS_BIRTH%' OR code LIKE 'MEDS_DEATH%')"  # SQL
_SEVERAL_UNITS = NoteTemplate("several_units", "These codes have several units, and a covariate for each: {codes}.")
_TEXT_RESULTS = NoteTemplate(
    "text_results",
    "Results that are text or a limit such as >60 are categories, named CODE//=TEXT or CODE//>60: "
    "{record_count:count record} of {code_count:count code}. Declare text that means a missing value with "
    "missing_values= (--missing-value).",
)
_OTHER_PERSON = r"(?!.*(?:DONOR|PARTNER|SPOUSE|FETAL|FETUS|BABY|INFANT|CHILD|TWIN|RELATIVE|PROVIDER|PHYSICIAN|SURGEON))"
_SEX = rf"{_OTHER_PERSON}(?:.*[\W_])?(?:GENDER|SEX)(?:(?:[\W_]ASSIGNED)?[\W_]AT[\W_]BIRTH)?[\W_]+"
_ROLE_PATTERNS = frozendict(
    birth="MEDS_BIRTH.*",
    death="MEDS_DEATH.*",
    male=rf"(?i:{_SEX}(?:M|MALE|8507)|SNOMED\W+248153007)",
    female=rf"(?i:{_SEX}(?:F|FEMALE|8532)|SNOMED\W+248152002)",
    demographic=r"(?i:(?:.*[\W_])?(?:GENDER|SEX|RACE|ETHNICITY)(?:[\W_].*)?|SNOMED\W+24815(?:3007|2002))",
)
_ROLE_KEYWORDS = "MEDS_|(?i:GENDER|SEX|RACE|ETHNICITY|24815)"  # a fast prefilter that matches the codes of every role
_VERSION_1_SEX = r"(?i:(?:GENDER|SEX)[\W_]+(?:M|MALE|F|FEMALE))"


def list_covariates(records: Records, transform_version: int, model_codes: Collection[str]) -> pd.DataFrame:
    """Return the table of `assign_covariate_names` with the column `is_sex`, for events and static facts.

    Version 1 of the transform named a covariate by its code alone. Models that were fitted on it still need that.
    """
    codes = records.codes
    if records.facts is not None:
        query = f"SELECT DISTINCT code AS packed_code, '' AS packed_source, 0 AS records FROM {records.facts}"
        codes = pd.concat([codes, unpack_codes(records.engine.fetch_table(query).to_pandas())], ignore_index=True)
        codes = codes.drop_duplicates(["packed_code", "packed_source"])
    if transform_version == 1:
        table = codes.assign(name=codes["code"], has_text=False, parsed_value=np.nan, is_extra=False)
        return table.assign(is_sex=table["name"].str.fullmatch(_VERSION_1_SEX))
    table = assign_covariate_names(codes, model_codes)
    return table.assign(is_sex=_has_role(table, "male") | _has_role(table, "female"))


def register_covariates(records: Records, covariates: pd.DataFrame) -> str:
    """Return a view that gives each (code, source) its covariate's `id` and `name`, and a unique `variant` number."""
    table = _use_packed_codes(covariates).assign(id=pd.factorize(covariates["name"])[0], variant=range(len(covariates)))
    table["parsed_value"] = table["parsed_value"].astype(object).where(table["parsed_value"].notna(), None)
    types = dict.fromkeys(("code", "source", "name"), pa.string()) | dict.fromkeys(("id", "variant"), pa.int32())
    types |= dict.fromkeys(("has_text", "is_extra", "is_sex"), pa.bool_()) | {"parsed_value": pa.float32()}
    return records.engine.create_lookup(table, **types)


def register_roles(records: Records, covariates: pd.DataFrame, outcome_roles: pd.DataFrame) -> str:
    """Return a view of (code, source, role) for birth, death, demographics and the outcome."""
    roles = [covariates[_has_role(covariates, role)].assign(role=role) for role in _ROLE_PATTERNS]
    table = _use_packed_codes(pd.concat([*roles, outcome_roles])).drop_duplicates(["code", "source", "role"])
    return records.engine.create_lookup(table, code=pa.string(), source=pa.string(), role=pa.string())


def describe_details(covariates: pd.DataFrame) -> list[Note]:
    """Return notes on the codes that were split by unit or by text result."""
    notes = []
    unit_counts = covariates[covariates["unit"] != ""].groupby("code")["unit"].nunique()
    if several_units := list(unit_counts.index[unit_counts > 1]):
        notes.append(_SEVERAL_UNITS(codes=several_units))
    categories = covariates[is_text_category(covariates)]
    if len(categories):
        notes.append(_TEXT_RESULTS(record_count=categories["records"].sum(), code_count=categories["code"].nunique()))
    return notes


def is_text_category(covariates: pd.DataFrame) -> pd.Series:
    return covariates["has_text"] & covariates["parsed_value"].isna()


def _has_role(covariates: pd.DataFrame, role: str) -> Mask:
    is_match = covariates["name"].str.contains(_ROLE_KEYWORDS).to_numpy(bool, copy=True)
    candidates = covariates[is_match]
    pattern = _ROLE_PATTERNS[role]
    is_match[is_match] = candidates["name"].str.fullmatch(pattern) | candidates["code"].str.fullmatch(pattern)
    return is_match


def _use_packed_codes(codes: pd.DataFrame) -> pd.DataFrame:
    """In the engine, the packed columns are called `code` and `source`."""
    return codes.assign(code=codes["packed_code"], source=codes["packed_source"])
