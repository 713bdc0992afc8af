"""Interrupted writes, outputs that are inputs, corrupt files, and files that exceed the size limits."""

import gzip
import json
import os
import resource
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from support import ROOT, TABLE_A

import outlast as ol
from outlast.graphical import read_alignment
from outlast.io import decompression
from outlast.io.tables import write_table

FIXTURES = ROOT / "tests" / "fixtures"
FIT = ["fit", "a.csv", "--time", "time", "--event", "event", "--formula", "x", "--correction", "none"]
FASTA = "".join(f">s{i}\n{row}\n" for i, row in enumerate(["ACDEFGHI", "ACDEFGHK", "A-DQFGYK", "GCDQWGYI"]))
RECORDS = "id,days,code\n" + "".join(f"{i},{40 * j},{'MI' if i == j else 'a'}\n" for i in range(9) for j in range(9))


@pytest.fixture
def input_files(run_cli):
    shutil.copy(TABLE_A, "a.csv")
    Path("a.fasta").write_text(FASTA)
    Path("records").mkdir()
    Path("records/events.csv").write_text(RECORDS)


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.usefixtures("input_files")
@pytest.mark.parametrize(
    "command",
    [
        [*FIT, "--out", "m"],
        *([*FIT, "--summary", f"s.{suffix}"] for suffix in ("csv", "csv.gz", "xlsx", "parquet")),
        [*FIT, "--report", "r.html"],
        ["contacts", "a.fasta", "--prior-width", 1, "--plot", "map.svg"],
        ["cohort", "records", "--outcome", "MI", "--out", "c"],
        ["simulate", "hospital", "--patients", 20, "--out", "h"],
        ["demo", "--out", "d.csv"],
    ],
    ids=lambda command: command[-1],
)
def test_failed_write_preserves_existing_file(run_cli, monkeypatch, command):
    if command[0] == "cohort":
        shutil.copytree(FIXTURES / "cohort-format-1", "c")
    elif command[0] != "simulate":
        Path(command[-1]).write_text("old")
    before, files_at_interrupt = read_all_files(), []

    def raise_interrupt(_):
        files_at_interrupt.append(
            {path: data for path, data in read_all_files().items() if not str(path).startswith(".")}
        )
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_interrupt)
        assert run_cli(*command).status == 130
    assert files_at_interrupt == [before] == [read_all_files()]

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500 if command[0] == "cohort" else 50, limits[1]))  # as a full disk
    try:
        result = run_cli(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.status, result.err.count("\n"), read_all_files()) == (2, 1, before)
    assert "File too large" in result.err


@pytest.mark.usefixtures("input_files")
def test_outputs_never_overwrite_inputs(run_cli, tmp_path):
    run_cli(*FIT, "--out", "m")
    os.symlink("a.csv", "soft.csv")
    os.link("a.csv", "hard.csv")
    os.symlink(tmp_path, "here")
    os.symlink("../a.csv", "records/linked.csv")
    shutil.copytree(FIXTURES / "cohort-format-1", "c")
    before = read_all_files()
    spellings = ["a.csv", "./a.csv", "records/../a.csv", tmp_path / "a.csv", "here/a.csv", "soft.csv", "hard.csv"]
    for command in [
        *([*FIT, option, name] for option in ("--out", "--summary", "--report") for name in spellings),
        *([name, *FIT[1:6], "--summary", "soft.csv"] for name in ("compare", "screen")),
        [*FIT, "--out", "same", "--report", "here/same"],
        [*FIT, "--out", "Same", "--report", "same"],
        ["fit", "soft.csv", *FIT[2:], "--model", "deep", "--checkpoint", "a.csv"],
        ["evaluate", "m", "a.csv", "--summary", "hard.csv"],
        ["predict", "m", "a.csv", "--out", "m"],
        ["predict", "m", "records", "--out", "a.csv"],
        ["predict", "m", "records", "--out", "records/new.csv"],
        ["predict", "m", "records", "--subjects", "hard.csv", "--out", "hard.csv"],
        ["fit", "c", "--out", "c/cohort.json"],
        ["contacts", "a.fasta", "--out", "here/a.fasta"],
        ["demo", "--out", "d.csv", "--report", "d.csv"],
        ["cohort", "records", "--outcome", "MI", "--out", "here/records"],
        ["cohort", "records", "--subjects", "c/subjects", "--outcome", "MI", "--out", "c"],
    ]:
        result = run_cli(*command)
        assert result.status == 2, command
        assert any(phrase in result.err for phrase in ("would overwrite", "part of the data", "holds the records"))
    assert read_all_files() == before


def corrupt_bytes(content, rng):
    """Return `content` truncated, or with one span bit-flipped, randomised, zeroed, deleted or duplicated."""
    start = rng.integers(len(content))
    head, part, tail = content[:start], content[start : (end := start + rng.choice([1, 1, 4, 60]))], content[end:]
    middles = [
        bytes(byte ^ 1 << rng.integers(8) for byte in part),
        rng.bytes(len(part)),
        bytes(len(part)),
        b"",
        2 * part,
    ]
    return [head, *(head + middle + tail for middle in middles)][rng.integers(6)]


def test_corrupt_cohort_is_rejected(tmp_path):
    (tmp_path / "events.csv").write_text(RECORDS)
    cohort = ol.ehr.patient_months(ol.ehr.read_events(tmp_path / "events.csv"), "MI", min_age=0, out=tmp_path / "c")
    rng, rejected_count = np.random.default_rng(0), 0
    for path in [path for path in sorted(cohort.path.rglob("*")) if path.is_file()]:
        original = path.read_bytes()
        for _ in range(60):
            path.write_bytes(content := corrupt_bytes(original, rng))
            try:
                ol.ehr.open_cohort(cohort.path)
            except ol.InputError:
                rejected_count += 1
            else:  # only the manifest's spacing, or the checksum's own name, can change unnoticed
                assert content == original or (
                    path.suffix == ".json" and parse_manifest_values(content) == parse_manifest_values(original)
                )
        path.write_bytes(original)
    assert rejected_count > 270


def parse_manifest_values(manifest):
    return list(json.loads(manifest).values())[:-1]


def test_corrupt_model_archive_entry_is_rejected(tmp_path):
    ol.load(FIXTURES / "format-2" / "parametric.outlast").save(path := tmp_path / "m")
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    rng, rejected_count, expected = np.random.default_rng(0), 0, ol.load(path).summary()
    for name in 100 * list(entries):
        with zipfile.ZipFile(path, "w") as archive:
            for entry_name, content in entries.items():
                archive.writestr(entry_name, corrupt_bytes(content, rng) if entry_name == name else content)
        try:
            assert ol.load(path).summary().equals(expected)
        except ol.ModelFileError:
            rejected_count += 1
    assert rejected_count > 180


@pytest.mark.parametrize("name", ["a.fasta", "a.sto", "a.fasta.gz", "t.csv", "t.xlsx", "t.parquet", "t.dta", "t.sav"])
def test_corrupt_tables_and_alignments_are_read_or_rejected(table_a, tmp_path, name):
    path, rng, rejected_count = tmp_path / name, np.random.default_rng(0), 0
    stockholm = "# STOCKHOLM 1.0\n#=GS a DE one\na ACd.E\nb A-.kE\n#=GC RF xx..x\n//\n"
    {
        ".fasta": lambda: path.write_text(FASTA),
        ".sto": lambda: path.write_text(stockholm),
        ".gz": lambda: path.write_bytes(gzip.compress(FASTA.encode(), mtime=0)),
        ".dta": lambda: pyreadstat.write_dta(table_a, path),
        ".sav": lambda: pyreadstat.write_sav(table_a, path),
    }.get(path.suffix, lambda: write_table(table_a, path))()
    original = path.read_bytes()
    for _ in range(40):
        path.write_bytes(corrupt_bytes(original, rng))
        try:
            (read_alignment if name.startswith("a") else ol.read_table)(path)
        except ol.InputError:
            rejected_count += 1
    assert rejected_count >= 10


def test_oversized_input_is_rejected_under_memory_limit(tmp_path):
    """Each file would take 2 GB or more to read, and there is half a GB to spare."""
    for name in ("bomb.csv.gz", "bomb.fasta.gz"):
        (tmp_path / name).write_bytes(gzip.compress(b"1,1\n" * (1 << 20)) * 500)
    for name in ("large.csv", "large.fasta", "large.dta"):
        with (tmp_path / name).open("wb") as stream:
            stream.truncate(5 << 30)
    for name in ("bomb.xlsx", "bomb.outlast"):
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("model.json", b" " * (1 << 20))
            archive.infolist()[0].file_size = 2 << 30
    with pd.ExcelWriter(tmp_path / "far.xlsx", engine="xlsxwriter") as workbook:
        for corner in ((0, 0), (1_000_000, 16_000)):
            pd.DataFrame([1]).to_excel(workbook, startrow=corner[0], startcol=corner[1])
    (tmp_path / "wide.csv").write_text("a," * 2_000_000 + "\n1")
    part, groups = pa.table({"a": pa.nulls(1 << 20, pa.float64())}), []
    pq.write_table(part, tmp_path / "long.parquet", metadata_collector=groups)
    pq.write_metadata(part.schema, tmp_path / "long.parquet", metadata_collector=500 * groups)
    script = """
import os, resource, outlast as ol, pyarrow.parquet
from outlast.graphical import read_alignment
readers = {"fasta": read_alignment, "outlast": ol.load, "": ol.read_table}
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (1 << 29)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name in os.listdir():
    try:
        next(read for suffix, read in readers.items() if suffix in name)(name)
    except ol.OutlastError as error:
        print(error)
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert ["limit" in line for line in process.stdout.splitlines()] == [True] * 10, process.stdout + process.stderr


def test_size_limit_applies_to_decompressed_size(tmp_path):
    (path := tmp_path / "t.gz").write_bytes(gzip.compress(RECORDS.encode()))
    assert decompression.read_text(path, "utf-8", len(RECORDS)) == RECORDS
    with pytest.raises(ol.InputError, match="the limit"):
        decompression.read_text(path, "utf-8", len(RECORDS) - 1)
