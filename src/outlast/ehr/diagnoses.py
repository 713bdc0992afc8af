"""Diagnosis codes in their recorded forms: their vocabulary, their code without dots, and their status."""

import re

import pandas as pd

# A record with one of these statuses is not an incident outcome. Only a history shows that the subject has had it.
UNCONFIRMED = "UNCONFIRMED"
RULED_OUT = "RULED_OUT"
HISTORY = "HISTORY"
FAMILY_HISTORY = "FAMILY_HISTORY"

CODE_PATTERNS = frozendict(
    icd9=re.compile(r"(\d{3}|V\d\d)(\.?\d{0,2})|E(0[0-3]|[89]\d)\d(\.?\d?)"),
    icd10=re.compile(r"[A-Z]\d[0-9A-Z](\.?[0-9A-Z]{0,4})"),
    snomed=re.compile(r"\d{6,18}"),
)
# Procedures, whose digits overlap those of diagnoses, have another word in front or another vocabulary suffix.
_DIAGNOSIS = re.compile(
    r"(?:(?:DIAGNOS[EI]S|DIAG|DX|CONDITION|MEDS_DEATH|CAUSE_OF_DEATH)[\W_]+)?"
    r"(?:(?:(?P<icd9>ICD[\W_]*9)|(?P<icd10>(?:ICD|CIM)[\W_]*10|KCD[5-8])|(?P<snomed>SNOMED))"
    r"(?:[\W_]*(?:CM|CT|GM|CN|CA|AM|SE|WHO))?[\W_]+)?"
    r"(?P<code>[A-Z0-9][A-Z0-9.]*)"
    r"(?:(?<=\.)-)?(?:\s*[+*!\N{DAGGER}].*|(?:\s+[GVAZRLB]{1,2}){1,2}|(?P<description>\s.*))?(?://(?:START|END))?"
)
# German ambulatory claims mark a diagnosis as confirmed (G), suspected (V), ruled out (A) or past (Z), before or after
# its side (R, L, B). Without a space, A is a seventh character of ICD-10-CM.
_CERTAINTY = r"(?:^|[\W_])[A-Z]\d\d(?:[.\d-]*[+*!]?\s+(?:[RLB]\s*)?(?P<spaced>[VAZ])|\.\d\d?(?P<joined>[VZ]))\s*[RLB]?$"
_CERTAINTY_STATUSES = frozendict(V=UNCONFIRMED, A=RULED_OUT, Z=HISTORY)


def parse_diagnoses(texts: pd.Series) -> pd.DataFrame:
    """Return the `vocabulary` and `undotted` code of each text that is a diagnosis, under the same index."""
    rows = []
    for index, text in texts.items():
        match = _DIAGNOSIS.fullmatch(text.upper())
        if match is None or (match["description"] and "." not in match["code"]):  # "B12 level" is no diagnosis
            continue
        code = re.sub(r"^(\d{4,})\.0$", r"\1", match["code"])  # an all-digit code that was exported as a float
        vocabularies = [name for name in CODE_PATTERNS if match[name]]
        vocabularies = vocabularies or [name for name, pattern in CODE_PATTERNS.items() if pattern.fullmatch(code)]
        rows += [(index, vocabulary, code.replace(".", "")) for vocabulary in vocabularies]
    return pd.DataFrame(rows, columns=["row", "vocabulary", "undotted"]).astype({"undotted": str}).set_index("row")


def parse_statuses(texts: pd.Series) -> pd.Series:
    """Return the status that a letter after an ICD-10 code states, or "" if there is none."""
    upper = texts.str.upper()
    letters = upper[upper.str.contains(r"[VAZ]\s*[RLB]?$")].str.extract(_CERTAINTY)
    statuses = letters["spaced"].fillna(letters["joined"]).dropna().map(_CERTAINTY_STATUSES.get)
    return statuses.astype(str).reindex(texts.index, fill_value="")
