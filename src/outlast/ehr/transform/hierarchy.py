"""The parents of codes: ICD categories, the `parent_codes` of MEDS, and the ancestors of OMOP concepts."""

import pandas as pd
import pyarrow as pa

from outlast.ehr import diagnoses
from outlast.ehr.records import Records

_CONCEPT = r"^(?:CONDITION|DRUG|PROCEDURE|DEVICE)//(\d+)$"
_ICD_CATEGORY_LENGTH = 3


def list_parents(records: Records, covariates: pd.DataFrame) -> pd.DataFrame:
    """Return the distinct pairs (code, parent), where `code` is a covariate's name.

    A parent is spelt as the outcome that matches it: `icd10:E11` or `concept:201820`; a MEDS parent is `parent:NAME`.
    A text result, or a diagnosis with a status such as ruled out, has none.
    """
    is_plain = ~covariates["has_text"] & (covariates["status"] == "")
    codes = covariates[is_plain].drop_duplicates("name").set_index("name")["code"]
    codes = codes[diagnoses.parse_statuses(codes) == ""]
    if records.is_omop:
        parents = [_find_ancestors(records, codes.str.extract(_CONCEPT, expand=False).dropna())]
    else:
        declared = _find_declared_parents(records, codes)
        parents = [_find_icd_categories(pd.concat([codes, declared])), "parent:" + declared]
    pairs = pd.concat(parents).astype(str)
    return pd.DataFrame({"code": pairs.index.astype(str), "parent": pairs.to_numpy()}).drop_duplicates()


def _find_icd_categories(codes: pd.Series) -> pd.Series:
    parsed = diagnoses.parse_diagnoses(codes).query("vocabulary != 'snomed'")
    is_external_cause = (parsed["vocabulary"] == "icd9") & parsed["undotted"].str.startswith("E")  # has a fourth digit
    categories = parsed["undotted"].str[:_ICD_CATEGORY_LENGTH]
    categories = categories.mask(is_external_cause, parsed["undotted"].str[: _ICD_CATEGORY_LENGTH + 1])
    return parsed["vocabulary"].astype(str) + ":" + categories


def _find_declared_parents(records: Records, codes: pd.Series) -> pd.Series:
    """Follow `Records.parents` to the top of the hierarchy, which may have cycles."""
    pairs = pd.DataFrame({"name": codes.index, "code": codes.to_numpy()})
    found = pairs[:0]
    if records.parents is not None:
        links = records.engine.fetch_table(f"SELECT code, parent FROM {records.parents}").to_pandas().dropna()
        while len(pairs):
            pairs = pairs.merge(links, on="code")[["name", "parent"]].set_axis(["name", "code"], axis=1)
            known_count = len(found)
            found = pd.concat([found, pairs]).drop_duplicates()
            pairs = found[known_count:]
    return found.set_index("name")["code"].astype(str)


def _find_ancestors(records: Records, concepts: pd.Series) -> pd.Series:
    """A concept is among its own ancestors, so that a parent also counts the records that have exactly its code."""
    if records.ancestors is None:
        return concepts[:0]
    lookup = records.engine.create_lookup(
        {"name": concepts.index, "descendant": concepts}, name=pa.string(), descendant=pa.string()
    )
    query = f"SELECT name, ancestor FROM {records.ancestors} JOIN {lookup} USING (descendant)"
    ancestors = records.engine.fetch_table(query).to_pandas().set_index("name")["ancestor"]
    return "concept:" + pd.concat([ancestors.astype(str), concepts])
