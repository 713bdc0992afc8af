"""Training speed beside pycox and plain PyTorch for the same network, and a default fit beside a random forest."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

import outlast as ol
from outlast.models.deep.config import resolve_config
from outlast.models.deep.devices import has_accelerator
from outlast.models.deep.fitting import Trainer
from outlast.models.deep.inputs import prepare_data
from outlast.simulate import cox_outcome

from . import isolated
from .deep_accuracy import load_data_set
from .deep_peers import to_numeric_matrix
from .isolated import deep
from .options import DATA_DIRECTORY
from .reporting import format_duration, print_header, print_row
from .timing import time_median

CODES_PER_ROW = 30
RUN_COUNT = 5
GPU_EPOCH_FACTOR = 10
PEERS = {
    "pycox": deep.build_pycox_trainer,
    "PyTorch": deep.build_torch_trainer,
    "PyTorch, CUDA graph": partial(deep.build_torch_trainer, uses_cuda_graph=True),
}
# rows, real columns, whether there are codes, hidden layers, bins, batch size, epochs timed
SHAPES = {
    "small dense table": (9600, 20, False, (64, 64), 24, 256, 30),
    "the paper's shape": (60_000, 89, True, (50, 50, 50), 400, 1000, 5),
}
TARGETS = {
    ("cpu", "small dense table"): {"pycox": 5, "PyTorch": None},
    ("cpu", "the paper's shape"): {"pycox": 3, "PyTorch": 2},
    ("cuda", "small dense table"): {"PyTorch": None},
    ("cuda", "the paper's shape"): {"PyTorch": 2, "PyTorch, CUDA graph": None},
}


def build_outlast_trainer(X, codes, y, hidden, bins, batch_size):
    """As for the peers, the data are prepared once. Each call trains a new network and validates it every epoch."""
    if codes is not None:
        starts = np.arange(0, codes.size + 1, CODES_PER_ROW)
        X = sparse.hstack(
            [X, sparse.csr_array((np.ones(codes.size), codes.ravel(), starts), (len(X), deep.CODE_COUNT))], "csr"
        )
    estimator = ol.DeepSurvival(preset="paper", hidden=hidden, bins=bins, batch_size=batch_size, patience=10_000)
    config = resolve_config(estimator.get_params(), estimator._defaults, len(y), False)
    trainer = Trainer(prepare_data(X, y, None, None, None, None), config)

    def train(epochs):
        trainer.config = replace(config, max_epochs=epochs)
        run = trainer.train_ensemble("network", trainer.build_architecture(), trainer.build_hyperparameters())
        assert run.epoch == epochs

    return train


def simulate_data(row_count, column_count, has_codes):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count))
    y = cox_outcome(X[:, 0], 0.4, rng)
    codes = rng.integers(deep.CODE_COUNT, size=(row_count, CODES_PER_ROW)) if has_codes else None
    X[rng.random(X.shape) < (0.7 if has_codes else 0)] = np.nan
    return X, codes, y


def print_speed_ups(name, device, run_count, checker):
    """The programs take turns, so that a change in the machine's load affects all of them."""
    row_count, column_count, has_codes, *network, epochs = SHAPES[name]
    epochs *= GPU_EPOCH_FACTOR if device == "cuda" else 1
    X, codes, y = simulate_data(row_count, column_count, has_codes)
    train = build_outlast_trainer(X, codes, y, *network)
    train(2)  # compilation
    for peer, target in TARGETS[device, name].items():
        arguments = PEERS[peer], device, epochs, X, codes, y.time, y.event, *network
        rates, peer_rates = np.empty((2, run_count, 2))
        for index in range(run_count):
            rates[index] = deep.measure_rates(train, row_count, 2 * epochs)
            peer_rates[index] = isolated.call_function(deep.measure_peer_rates, *arguments)
        for column, clock in enumerate(("wall", "CPU") if device == "cpu" else ("wall",)):
            ratios = rates[:, column] / peer_rates[:, column]
            cell = checker.check(", ".join(f"{ratio:.1f}" for ratio in ratios), ratios.min() >= (target or 0))
            rate, peer_rate = (f"{np.median(values[:, column]):,.0f}" for values in (rates, peer_rates))
            print_row(name, clock, rate, peer, peer_rate, cell, target or "")


def time_first_fit():
    """Run in a new process, so that compilation counts."""
    X, y = load_data_set("support2")
    estimator = ol.DeepSurvival()
    print(time_median(lambda: estimator.fit(X, y), 1)[0])


def run(options, checker):
    device = "cuda" if has_accelerator() else "cpu"
    print_header("training rows per second", "clock", "outlast", "peer", "its rate", "speed-up in each run", "target")
    if isolated.is_installed("pycox" if device == "cpu" else "torch"):
        for name, _ in options.select_items(SHAPES):
            print_speed_ups(name, device, options.study_count or RUN_COUNT, checker)
    if options.is_selected("first fit") and isolated.is_installed("sksurv") and DATA_DIRECTORY.exists():
        code = "from benchmarks.deep_speed import time_first_fit; time_first_fit()"
        seconds = float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
        X, y = load_data_set("support2")
        peer_seconds = isolated.call_function(deep.time_default_forest, to_numeric_matrix(X), y.time, y.event)
        time_ratio = checker.check(f"{seconds / peer_seconds:.1%}", seconds < peer_seconds / 5)
        print(f"\nA first default fit on support2 takes {format_duration(seconds)}, compilation included: {time_ratio}")
        print(f"of the {format_duration(peer_seconds)} of scikit-survival's default forest (target 20%).")
        print("The forest is timed on a quarter of its trees.")
