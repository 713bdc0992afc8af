"""Time one peer's Potts fit on a FASTA file. Run as a script, since pydca needs an environment of its own.

Arguments: the peer, the file, its maximum iterations, and a file for the sites x sites scores. It prints the seconds.
"""

import os
import sys
import time

import numpy as np

THREADS = len(os.sched_getaffinity(0))


def fit_pydca(file, iterations):
    from pydca.plmdca.plmdca import PlmDCA

    start = time.perf_counter()
    model = PlmDCA(file, "protein", max_iterations=iterations, num_threads=THREADS)
    scores = np.zeros((model.sequences_len,) * 2)
    for pair, score in model.compute_sorted_FN_APC():
        scores[pair] = score
    return scores, time.perf_counter() - start


def fit_structuredca(file, iterations):
    from structuredca import StructureDCA

    start = time.perf_counter()
    options = {"min_seqid": None, "verbose": False, "disable_warnings": True, "use_sparse_J": False}
    model = StructureDCA(file, None, max_iterations=iterations, num_threads=THREADS, **options)
    return model.dca_model.frobenius_norm(apc_correction=True), time.perf_counter() - start


if __name__ == "__main__":
    peer, file, iterations, output_path = sys.argv[1:]
    scores, seconds = {"pydca": fit_pydca, "StructureDCA": fit_structuredca}[peer](file, int(iterations))
    np.save(output_path, scores)
    print(seconds)
