"""The records of a simulated hospital's patients, as a MEDS data set.

Sicker patients have more visits, more tests, and more severe codes. Values are measured with error, and a chronic
condition is coded at only some visits.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from outlast import progress
from outlast.errors import check_integer
from outlast.io.files import PathLike, write_directory_atomically
from outlast.numerics.arrays import Index, Vector
from outlast.simulate.patients import DAYS_PER_YEAR, Patients
from outlast.simulate.studies import Seed

MAX_PATIENTS = 50_000_000
_SHARD_PATIENTS = 10_000
_LAB_COUNT = 80
_PANEL_SIZE = 8
_MEDICATION_COUNT = 5000
_DIAGNOSIS_COUNT = 13_000
_ICD = "DIAGNOSIS//ICD//9//"
# Each vital sign's mean and standard deviation.
_VITALS = frozendict({
    "systolic": (128, 17), "diastolic": (78, 10), "bmi": (27, 4.5), "weight": (78, 15), "height": (169, 9),
    "pulse": (74, 11), "breathing": (16, 2.5), "temperature": (36.8, 0.4), "oxygen": (97, 1.2),
})  # fmt: skip
_DESCRIPTIONS = frozendict({
    "MEDS_BIRTH": "Birth", "MEDS_DEATH": "Death", "GENDER//F": "Female", "GENDER//M": "Male",
    "REGISTRATION//END": "End of registration", f"{_ICD}41071": "Myocardial infarction",
    f"{_ICD}4111": "Unstable angina", f"{_ICD}4139": "Angina", f"{_ICD}78650": "Chest pain", f"{_ICD}25000": "Diabetes",
    f"{_ICD}3051": "Tobacco use", f"{_ICD}4019": "Hypertension", "MEDICATION//metformin": "Metformin",
    "MEDICATION//lisinopril": "Lisinopril", "MEDICATION//atorvastatin": "Atorvastatin",
})  # fmt: skip
CODES = [
    *_DESCRIPTIONS,
    *(f"VITAL//{name}" for name in _VITALS),
    *(f"LAB//{name}" for name in ("ldl", "hba1c", *(f"test{number}" for number in range(3, _LAB_COUNT + 1)))),
    *(f"MEDICATION//drug{number}" for number in range(4, _MEDICATION_COUNT + 1)),
]
_FIRST_VITAL_INDEX = len(_DESCRIPTIONS)
FIRST_DRUG_INDEX = _FIRST_VITAL_INDEX + len(_VITALS) + _LAB_COUNT
FIRST_DIAGNOSIS_INDEX = len(CODES)
CODES += [
    code
    for number in range(101, 99_999, 7)
    if not 41_000 <= number < 41_500 and (code := f"{_ICD}{number:05}") not in _DESCRIPTIONS
][: _DIAGNOSIS_COUNT - 7]


class _Entries(NamedTuple):
    """Records to write. `encounter` indexes a shard's list of (patient, time), and `code` indexes `CODES`."""

    encounter: Index
    code: Index | int
    value: Vector | float = np.nan


def hospital(path: PathLike, patients: int = 300_000, random_state: Seed = 0) -> Patients:
    """Write the MEDS records of a simulated hospital, and return the true model.

    The records have 9 vital signs, 80 laboratory tests, 5,000 medications and 13,000 diagnoses.

    Parameters
    ----------
    path : path-like
        A new or empty directory.
    patients : int
        The number of patients.
    random_state : int or numpy.random.Generator
        The seed.
    """
    check_integer("patients", patients, 1, MAX_PATIENTS)
    rng = np.random.default_rng(random_state)
    with write_directory_atomically(path) as directory:
        truth = Patients.draw(patients, rng)
        for name in ("data", "metadata"):
            (directory / name).mkdir()
        for first in progress.track_items(range(0, patients, _SHARD_PATIENTS), "Simulating"):
            table = _simulate_shard(truth, np.arange(first, min(first + _SHARD_PATIENTS, patients)), rng)
            # Without Arrow's own schema, readers see the plain strings that MEDS asks for.
            pq.write_table(
                table,
                directory / "data" / f"{first // _SHARD_PATIENTS}.parquet",
                row_group_size=1 << 18,
                store_schema=False,
            )
        parents = pa.nulls(len(CODES), pa.list_(pa.string()))
        code_metadata = {"code": CODES, "description": list(map(_DESCRIPTIONS.get, CODES)), "parent_codes": parents}
        pq.write_table(pa.table(code_metadata), directory / "metadata" / "codes.parquet")
        split = rng.choice(["train", "tuning", "held_out"], patients, p=[10 / 12, 1 / 12, 1 / 12])  # as in the paper
        splits = pa.table({"subject_id": np.arange(1, patients + 1), "split": split})
        pq.write_table(splits, directory / "metadata" / "subject_splits.parquet")
        dataset_metadata = {"dataset_name": "Simulated hospital", "etl_name": "outlast", "meds_version": "0.4.0"}
        (directory / "metadata" / "dataset.json").write_text(json.dumps(dataset_metadata))
    return truth


def _simulate_shard(truth: Patients, patient_indices: Index, rng: np.random.Generator) -> pa.Table:
    duration = (truth.exit - truth.entry)[patient_indices]
    routine = np.repeat(
        patient_indices, 1 + rng.poisson(4.05 * np.exp(0.3 * truth.illness[patient_indices]) * duration / DAYS_PER_YEAR)
    )
    episodes = (truth.episode_patient >= patient_indices[0]) & (truth.episode_patient <= patient_indices[-1])
    cases = patient_indices[truth.onset[patient_indices] < truth.exit[patient_indices]]
    exit_code = np.where(truth.died[patient_indices], CODES.index("MEDS_DEATH"), CODES.index("REGISTRATION//END"))
    # The patients, times and code of each type of encounter. The first two types are visits.
    encounter_types: list[tuple[Index, Vector, Index | int]] = [
        (routine, rng.uniform(truth.entry[routine], truth.exit[routine]), -1),  # has no code
        (truth.episode_patient[episodes], truth.episode_time[episodes], CODES.index(f"{_ICD}78650")),
        (cases, np.maximum(truth.onset, truth.entry)[cases], CODES.index(f"{_ICD}41071") + cases % 3),
        (
            patient_indices,
            np.full(len(patient_indices), -np.inf),
            CODES.index("GENDER//F") + truth.male[patient_indices],
        ),
        (patient_indices, truth.birth[patient_indices], CODES.index("MEDS_BIRTH")),
        (patient_indices, truth.exit[patient_indices], exit_code),
    ]
    patient, time = (np.concatenate([encounter_type[part] for encounter_type in encounter_types]) for part in (0, 1))
    starts = np.cumsum([0, *(len(encounter_type[0]) for encounter_type in encounter_types)])
    entries = [
        _Entries(np.arange(starts[k], starts[k + 1]), encounter_types[k][2]) for k in range(1, len(encounter_types))
    ]
    visit_patients = patient[: starts[2]]
    entries += [*_simulate_measurements(truth, visit_patients, rng), *_simulate_codes(truth, visit_patients, rng)]

    encounter, code, value = (
        np.concatenate([np.broadcast_to(part[field], len(part.encounter)) for part in entries]) for field in range(3)
    )
    order = np.lexsort((time, patient)).argsort()[encounter].argsort(kind="stable")
    encounter = encounter[order]
    is_static = np.isinf(time)
    seconds = np.floor(np.where(is_static, 0, time) * 86_400).astype(np.int64)
    return pa.table(
        {
            "subject_id": patient[encounter] + 1,
            "time": pa.array(seconds[encounter] * 10**6, pa.timestamp("us"), mask=is_static[encounter]),
            "code": pa.DictionaryArray.from_arrays(code[order].astype(np.int32), CODES),
            "numeric_value": pa.array(value[order].astype(np.float32), from_pandas=True),
        }
    )


def _simulate_measurements(truth: Patients, visit_patients: Index, rng: np.random.Generator) -> Iterator[_Entries]:
    illness, pressure, mass = (trait[visit_patients] for trait in (truth.illness, truth.pressure, truth.body_mass))
    height = np.where(truth.male[visit_patients], 0.7, -0.7)
    # The systematic part of each z-score, and the standard deviation of its noise.
    vitals = [
        (pressure, 0.4), (0.7 * pressure, 0.7), (mass, 0.1), (0.8 * mass + 0.5 * height, 0.3), (height, 0.7),
        (0.5 * illness, 0.85), (0.4 * illness, 0.9), (0.1 * illness, 1.0), (-0.5 * illness, 0.85),
    ]  # fmt: skip
    is_examined = rng.random(len(visit_patients)) < 0.7
    for j, ((level, noise), (mean, sd)) in enumerate(zip(vitals, _VITALS.values(), strict=True)):
        visits = np.flatnonzero(is_examined & (rng.random(len(visit_patients)) < (0.9 if j < 4 else 0.5)))
        yield _Entries(
            visits, _FIRST_VITAL_INDEX + j, np.round(mean + sd * (level[visits] + rng.normal(0, noise, len(visits))), 1)
        )
    specific_levels = [truth.cholesterol[visit_patients], 2.5 * truth.diabetic[visit_patients]]
    for panel in range(_LAB_COUNT // _PANEL_SIZE):
        visits = np.flatnonzero(rng.random(len(visit_patients)) < expit(-2 - 0.3 * panel + 0.7 * illness))
        for j in range(panel * _PANEL_SIZE, (panel + 1) * _PANEL_SIZE):
            level, noise = (specific_levels[j][visits], 0.3) if j < 2 else (0.6 * np.cos(j) * illness[visits], 0.8)
            skewed = (3 + 2 * j) * np.exp(0.2 * (level + noise * rng.standard_t(6, len(visits))))
            yield _Entries(visits, _FIRST_VITAL_INDEX + len(_VITALS) + j, np.round(skewed, 2))


def _simulate_codes(truth: Patients, visit_patients: Index, rng: np.random.Generator) -> Iterator[_Entries]:
    diabetic = truth.diabetic[visit_patients]
    hypertensive = truth.pressure[visit_patients] > 0.7
    probabilities = {
        f"{_ICD}25000": 0.6 * diabetic, "MEDICATION//metformin": 0.5 * diabetic,
        f"{_ICD}4019": 0.5 * hypertensive, "MEDICATION//lisinopril": 0.5 * hypertensive,
        f"{_ICD}3051": 0.5 * truth.smoker[visit_patients],
        "MEDICATION//atorvastatin": 0.5 * (truth.cholesterol[visit_patients] > 1),
    }  # fmt: skip
    for code, probability in probabilities.items():
        yield _Entries(np.flatnonzero(rng.random(len(visit_patients)) < probability), CODES.index(code))
    patients, patient_positions = np.unique(visit_patients, return_inverse=True)
    illness = truth.illness[patients]
    for first, end, mean_chronic_count in (
        (FIRST_DRUG_INDEX, FIRST_DIAGNOSIS_INDEX, 3.5),
        (FIRST_DIAGNOSIS_INDEX, len(CODES), 4.0),
    ):
        sizes = rng.poisson(mean_chronic_count * np.exp(0.35 * illness))
        chronic_codes = first + _sample_code_indices(np.repeat(illness, sizes), end - first, rng)
        visits = np.repeat(np.arange(len(visit_patients)), sizes[patient_positions])
        code_positions = (
            np.arange(len(visits)) - (sizes[patient_positions].cumsum() - sizes.cumsum()[patient_positions])[visits]
        )
        is_coded = rng.random(len(visits)) < 0.35
        yield _Entries(visits[is_coded], chronic_codes[code_positions[is_coded]])
        visits = np.repeat(np.arange(len(visit_patients)), rng.poisson(0.6, len(visit_patients)))
        yield _Entries(visits, first + _sample_code_indices(illness[patient_positions[visits]], end - first, rng))


def _sample_code_indices(illness: Vector, count: int, rng: np.random.Generator) -> Index:
    """Sample from a long-tailed distribution over `count` codes. Odd codes are more likely with greater `illness`."""
    pairs = count // 2
    rank = (10 * (1 + pairs / 10) ** rng.random(len(illness)) - 10).astype(np.intp)
    return 2 * np.minimum(rank, pairs - 1) + (rng.random(len(illness)) < expit(illness - 0.5))
