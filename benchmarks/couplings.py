"""Spin couplings against a known truth; protein contacts beside other pseudo-likelihood programs; memory.

A peer is run with the Python that PYDCA_PYTHON or STRUCTUREDCA_PYTHON names, or else with this one. Its iterations are
raised until it reaches the target's precision, or until it is slower than the target asks.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import outlast as ol
from outlast.graphical import read_alignment

from .options import DATA_DIRECTORY
from .reporting import format_duration, print_header, print_row
from .timing import time_median

PFAM = DATA_DIRECTORY / "pfam"
PEER_SCRIPT = Path(__file__).with_name("coupling_peers.py")
# Each pair is coupled with this probability, and the couplings at a site have this root sum of squares.
GLASSES = {
    "all pairs, 0.5": (1.0, 0.5),
    "all pairs, 0.8": (1.0, 0.8),
    "10% of pairs, 0.6": (0.1, 0.6),
    "4% of pairs, 0.6": (0.04, 0.6),
}
LARGE_FIT = """
import resource, time, numpy as np, outlast as ol
rng = np.random.default_rng(0)
founders = np.array([rng.choice(21, 100, p=rng.dirichlet(np.full(21, 0.3))) for _ in range(300)]).T
codes = np.where(rng.random((10_000, 300)) < 0.3, rng.integers(21, size=(10_000, 300)), founders.repeat(100, axis=0))
rows = ["".join(row) for row in np.array(list("-ACDEFGHIKLMNPQRSTVWY"))[codes]]
start = time.perf_counter()
ol.Potts().fit(rows).contact_scores()
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def run(options, checker):
    """--only is matched against the spin glasses' names, "contacts" and "memory"."""
    measure_ising_validity(options, checker)
    for _, measure in options.select_items({"contacts": measure_contacts, "memory": measure_memory}):
        print()
        measure(checker)


def build_spin_glass(density, spread, rng, sites=100):
    J = np.triu(rng.normal(size=(sites, sites)) * (rng.random((sites, sites)) < density), 1)
    return ol.Ising.from_parameters((J + J.T) * spread / np.sqrt(sites * density))


def measure_ising_validity(options, checker):
    study_count = options.study_count or 12
    print_header("Coupled, and spread", "Slope", "Uncorrected", "95% coverage", "False edges at 5%")
    for name, setting in options.select_items(GLASSES):
        results = []
        for index in range(study_count):
            rng = np.random.default_rng([index, options.seed])
            truth = build_spin_glass(*setting, rng)
            table = ol.Ising().fit(truth.sample(500, random_state=rng)).summary()
            J = truth.summary()["coupling"]
            edges = table["p_adjusted"] <= 0.05
            slopes = [table[column] @ J / (J @ J) for column in ("coupling", "coupling_uncorrected")]
            coverage = np.mean(np.abs(table["coupling"] - J) < 1.96 * table["se"])
            results.append([*slopes, coverage, (edges & (J == 0)).sum() / max(edges.sum(), 1)])
        slope, uncorrected, coverage, fdr = np.mean(results, axis=0)
        error = np.std(results, axis=0)[3] / study_count**0.5
        rate = checker.check(f"{fdr:.1%}", fdr < 0.05 + 2 * error) if setting[0] < 1 else ""
        slope_cell = checker.check(f"{slope:.3f}", abs(slope - 1) < 0.05)
        print_row(name, slope_cell, f"{uncorrected:.2f}", f"{coverage:.1%}", rate)


def measure_contacts(checker):
    first, second, _, distance = np.loadtxt(PFAM / "PF00014_struct.dat").T
    is_separated = second - first >= 5
    pairs = (first[is_separated].astype(int) - 1, second[is_separated].astype(int) - 1)
    is_contact = distance[is_separated] < 8

    def compute_precision(scores):
        return is_contact[np.argsort(-scores[pairs])[:53]].mean()

    # StructureDCA keeps only the sites at which the first sequence has no gap.
    rows = sorted(read_alignment(PFAM / "PF00014_mgap6.fasta.gz"), key=lambda row: "-" in row)
    with tempfile.TemporaryDirectory() as directory:
        file, output_path = Path(directory, "family.fasta"), Path(directory, "scores.npy")
        file.write_text("".join(f">s{n}\n{row}\n" for n, row in enumerate(rows)))
        seconds, scores = time_median(lambda: ol.Potts().fit(read_alignment(file)).contact_scores(), 3)
        print_header("PF00014", "Top 53 within 8 angstroms", "Time", "Times outlast's")
        precision = compute_precision(scores)
        print_row("outlast", checker.check(f"{precision:.0%}", precision >= 0.9), format_duration(seconds), "")
        for peer in ("pydca", "StructureDCA"):
            python = os.environ.get(f"{peer.upper()}_PYTHON", sys.executable)
            for iterations in (3, 6, 12, 25, 50, 100):
                command = [python, PEER_SCRIPT, peer, file, str(iterations), output_path]
                peer_seconds = float(subprocess.check_output(command, stderr=subprocess.PIPE).split()[-1])
                if (precision := compute_precision(np.load(output_path))) >= 0.9 or peer_seconds > 10 * seconds:
                    break
            ratio = checker.check(f"{peer_seconds / seconds:.1f}", peer_seconds > 2 * seconds)
            print(f"| {peer}, {iterations} iterations | {precision:.0%} | {format_duration(peer_seconds)} | {ratio} |")


def measure_memory(checker):
    process = subprocess.run([sys.executable, "-c", LARGE_FIT], capture_output=True, text=True, check=True)
    seconds, peak = map(float, process.stdout.split())
    memory = checker.check(f"{peak / 1e9:.2f} GB", peak < 4e9)
    print(f"300 sites, 10,000 sequences: {format_duration(seconds)}, {memory} in all.")
