"""Finds the codes that a pattern means. Patterns are matched against the distinct codes, and never enter SQL."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from outlast.ehr import diagnoses
from outlast.ehr.codes import assign_covariate_names
from outlast.ehr.patterns import PATTERN_TYPES, parse_code_range
from outlast.ehr.records import Records
from outlast.errors import InputError, format_list
from outlast.io.notes import Note, NoteTemplate
from outlast.numerics.arrays import Mask

_CHD_ICD = ("icd9:410", "icd9:411", "icd9:413", "icd10:I20", "icd10:I21", "icd10:I22", "icd10:I24")
# SNOMED codes, with their OMOP concepts where those are needed as ancestors or to match without a concept table.
_CHD_SNOMED = frozendict({
    "22298006": "4329847",  # myocardial infarction
    "57054005": "312327",  # acute myocardial infarction
    "54329005": "434376",  # of the anterior wall
    "76593002": "441579",  # of the inferoposterior wall
    "73795002": None,  # of the inferior wall
    "70422006": "444406",  # subendocardial
    "401303003": None,  # with ST elevation
    "401314000": None,  # without ST elevation
    "394659003": None,  # acute coronary syndrome
    "413439005": None,  # acute ischaemic heart disease
    "194828000": "321318",  # angina
    "4557003": "315296",  # unstable angina
    "233819005": None,  # stable angina
    "59021001": "315832",  # angina decubitus
})  # fmt: skip
_OLD_INFARCTION = "314666"  # a descendant of myocardial infarction
_CHRONIC_ICD = ("icd9:412", "icd9:414", "icd10:I25")  # some of these map to descendants of angina
_CONCEPT = r"^(?:CONDITION|DRUG|PROCEDURE|DEVICE|MEASUREMENT|OBSERVATION|VISIT|CAUSE_OF_DEATH)//(\d+)"
# Observation concepts that mark the condition in value_as_concept_id, or in the source value, as a history.
_CONTEXTS = frozendict.fromkeys(("1340204", "4214956", "4188893"), diagnoses.HISTORY)
_CONTEXTS |= dict.fromkeys(("4167217", "4210989"), diagnoses.FAMILY_HISTORY)
_NO_DESCENDANTS = NoteTemplate(
    "no_descendants",
    "There is no table 'concept_ancestor', so concepts matched without their descendants.",
    is_warning=True,
)
_PARTIAL_CHD = NoteTemplate(
    "partial_chd", "Without a table 'concept_ancestor', chd has only the commonest SNOMED codes."
)


class CodeMatcher:
    """Matches patterns against `codes`, a table like `Records.codes`. Each mask has an entry for each of its rows."""

    def __init__(self, records: Records, codes: pd.DataFrame) -> None:
        self.records = records
        self.codes = codes
        self.notes: list[Note] = []
        self.concepts = self.codes["code"].str.extract(_CONCEPT, expand=False)
        self.contexts = self.concepts.map(lambda concept: _CONTEXTS.get(concept, ""))
        self.contexts = self.contexts.where(self.codes["code"].str.startswith("OBSERVATION//"), "")
        self.value_concepts = self.codes["code"].str.extract(r"//=(\d+)$", expand=False).where(self.contexts != "")

    @cached_property
    def statuses(self) -> pd.Series:
        return self.codes["status"].where(self.codes["status"] != "", diagnoses.parse_statuses(self.codes["code"]))

    def match_pattern(self, pattern: str) -> tuple[Mask, Mask]:
        """Return masks of the codes that match `pattern`, and of the personal or family histories that mention it."""
        pattern_type, _, target = pattern.partition(":")
        if pattern_type not in PATTERN_TYPES or not target:
            pattern_type = "name"
            target = pattern
        if pattern_type == "concept":
            if not re.fullmatch(r"[0-9]{1,18}", target):
                raise InputError(f"An OMOP concept id is a whole number, not {target!r}.")
            if self.records.ancestors is None:
                self.notes.append(_NO_DESCENDANTS())
            return self._match_concepts(self._add_descendants([str(int(target))]))
        if pattern_type in diagnoses.CODE_PATTERNS:
            return self._match_diagnoses([pattern])
        names = assign_covariate_names(self.codes, [target])["name"] if "/" in target else self.codes["code"]
        if pattern_type == "prefix":
            is_match = names.str.upper().str.startswith(target.upper())
        else:
            names = pd.concat([names, self.codes["code"], get_descriptions(self.records, self.codes["code"])])
            is_match = names.str.casefold() == target.casefold()
        direct = self.codes.index.isin(is_match.index[is_match])
        if pattern.lower() != "chd":
            return direct, np.zeros_like(direct)
        chd, mentioned = self._match_chd()
        return direct | chd, mentioned

    def _match_chd(self) -> tuple[Mask, Mask]:
        concepts = self._add_descendants([concept for concept in _CHD_SNOMED.values() if concept])
        by_concept = np.array(self._match_concepts(concepts - self._add_descendants([_OLD_INFARCTION])))
        by_concept |= np.array(self._match_diagnoses([f"snomed:{code}" for code in _CHD_SNOMED]))
        by_concept &= ~np.any(self._match_diagnoses(_CHRONIC_ICD), axis=0)
        by_icd = np.array(self._match_diagnoses(_CHD_ICD))
        if (by_concept & ~by_icd).any() and self.records.ancestors is None:
            self.notes.append(_PARTIAL_CHD())
        direct, mentioned = by_concept | by_icd
        return direct, mentioned

    def _match_diagnoses(self, patterns: Sequence[str]) -> tuple[Mask, Mask]:
        direct, mentioned = np.zeros((2, len(self.codes)), dtype=bool)
        has_context = (self.contexts != "").to_numpy()
        snomed_codes = []
        for pattern in patterns:
            pattern_type = pattern.partition(":")[0]
            first, last = parse_code_range(pattern)
            candidates = self._diagnoses["undotted"][self._diagnoses["vocabulary"] == pattern_type]
            if pattern_type == "snomed":  # its digits do not encode its position in the hierarchy
                is_match = candidates == first
            else:
                is_match = (candidates.str[: len(first)] >= first) & (candidates.str[: len(last)] <= last)
            rows = self.codes.index.isin(candidates.index[is_match])
            is_history_code = first.startswith("V" if pattern_type == "icd9" else "Z")  # the user asks for the history
            direct |= rows & (is_history_code | ~has_context)
            mentioned |= rows & has_context
            if pattern_type == "snomed":
                snomed_codes.append(first)
        standard, standard_mentioned = self._match_concepts(self._find_snomed_concepts(snomed_codes))
        return direct | standard, mentioned | standard_mentioned

    def _match_concepts(self, concepts: set[str]) -> tuple[Mask, Mask]:
        return self.concepts.isin(concepts).to_numpy(bool), self.value_concepts.isin(concepts).to_numpy(bool)

    def _find_snomed_concepts(self, snomed_codes: list[str]) -> set[str]:
        concepts = {concept for code in snomed_codes if (concept := _CHD_SNOMED.get(code))}
        if snomed_codes and self.records.concepts is not None:
            engine = self.records.engine
            codes = engine.create_lookup({"concept_code": snomed_codes}, concept_code=pa.string())
            query = f"SELECT concept FROM {self.records.concepts} JOIN {codes} USING (concept_code)"
            concepts.update(engine.fetch_column(f"{query} WHERE vocabulary = 'SNOMED'"))
        return concepts

    def _add_descendants(self, concepts: list[str]) -> set[str]:
        """Each of `concepts` consists of digits only."""
        if self.records.ancestors is None:
            return set(concepts)
        query = f"SELECT descendant FROM {self.records.ancestors} WHERE ancestor IN ({', '.join(map(repr, concepts))})"
        return {*concepts, *self.records.engine.fetch_column(query)}

    @cached_property
    def _diagnoses(self) -> pd.DataFrame:
        """The vocabulary and undotted code of each diagnosis, indexed by its row in `Records.codes`."""
        records = self.records
        codes = self.codes
        names = codes["source"] if records.is_omop else codes["code"]
        if records.parents is not None:
            parents = records.engine.fetch_table(f"SELECT code, parent FROM {records.parents}").to_pandas()
            parent_codes = codes[["code"]].join(parents.set_index("code"), on="code")["parent"].dropna()
            names = pd.concat([names, parent_codes])
        return diagnoses.parse_diagnoses(names)


def get_descriptions(records: Records, codes: pd.Series) -> pd.Series:
    """Return the description of each of `codes`, or "" if it has none."""
    if records.descriptions is None or not len(codes):
        return pd.Series("", index=codes.index, dtype=str)
    keys = codes.str.extract(_CONCEPT, expand=False).fillna("") if records.is_omop else codes
    lookup = records.engine.create_lookup({"code": keys.unique()}, code=pa.string())
    query = f"SELECT code, min(description) AS text FROM {records.descriptions} JOIN {lookup} USING (code) GROUP BY 1"
    descriptions = records.engine.fetch_table(query).to_pandas().set_index("code")["text"]
    return keys.map(descriptions).astype(object).fillna("").astype(str)


def describe_spellings(records: Records, criterion: str) -> str:
    """Return the error message for a `criterion` that matches no code."""
    codes = records.codes
    if not len(codes):
        return "The records hold no events with a code."
    if (codes["source"] != "").any():
        codes = codes[codes["source"] != ""]
        pairs = codes[["code", "source"]].drop_duplicates().head(8).to_numpy()
        examples = [f"{source} (concept {code.split('//')[1]})" for code, source in pairs]
    else:  # the most frequent code with each prefix
        prefixes = codes["code"].str.replace(r"(?<=//)[^/]*$|(?<=//)(?!ICD|9//|10//).*", "", regex=True)
        examples = codes["code"][~prefixes.duplicated()].tolist()
        examples.sort(key=lambda code: not re.match("DIAG|DX|ICD|SNOMED|CONDITION", code.upper()))
    return (
        f"No record matches the {criterion}. Codes here are spelt like "
        f"{format_list(examples, max_items=10)}. Give it by name, or as in 'icd10:I21', "
        "'snomed:53741008', 'concept:317576' or 'prefix:DIAGNOSIS//'."
    )
