"""The isolated peers of the deep models: their predictions, and their training speed."""

import tempfile
from itertools import pairwise
from time import perf_counter, process_time

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ..timing import time_median

CODE_COUNT = 18_000


def impute_and_scale(train, test):
    """Return both tables with median imputation, missingness indicators and standardisation."""
    steps = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    return steps.fit_transform(train).astype("float32"), steps.transform(test).astype("float32")


def predict_with_forest(train, time, event, test, times):
    """With leaves of 15, which predicts better than the default of 3, and times on 100 quantiles to save memory."""
    from sksurv.ensemble import RandomSurvivalForest
    from sksurv.util import Surv

    grid = np.unique(np.quantile(time, np.linspace(0, 1, 101)))
    model = RandomSurvivalForest(min_samples_leaf=15, n_jobs=-1, random_state=0)
    model.fit(train, Surv.from_arrays(event, grid[np.searchsorted(grid, time)]))
    curves = model.predict_survival_function(test, return_array=True)
    return model.predict(test), np.array([np.interp(times, model.unique_times_, curve) for curve in curves])


def predict_with_pycox(train, time, event, test, times):
    """Its discrete-hazard model, with two layers of 64, dropout and early stopping."""
    import torch
    import torchtuples as tt
    from pycox.models import LogisticHazard

    torch.manual_seed(0)
    train, test = impute_and_scale(train, test)
    is_validation = np.arange(len(time)) % 5 == 0
    bins = LogisticHazard.label_transform(24, scheme="quantiles")
    target = bins.fit_transform(time, event.astype(int))
    network = tt.practical.MLPVanilla(train.shape[1], [64, 64], bins.out_features, dropout=0.3)
    model = LogisticHazard(network, tt.optim.Adam(0.003), duration_index=bins.cuts)
    parts = [(train[rows], tuple(part[rows] for part in target)) for rows in (~is_validation, is_validation)]
    with tempfile.TemporaryDirectory() as directory:
        stopping = tt.callbacks.EarlyStopping(file_path=f"{directory}/best.pt")
        model.fit(*parts[0], 256 if len(time) > 1000 else 32, 200, [stopping], False, val_data=parts[1])
    curves = np.array([np.interp(times, bins.cuts, curve) for curve in model.predict_surv(test)])
    return -curves.mean(axis=1), curves


def time_default_forest(X, time, event):
    """Timed on 25 of its 100 trees, which are fitted sequentially."""
    from sksurv.ensemble import RandomSurvivalForest
    from sksurv.util import Surv

    forest = RandomSurvivalForest(n_estimators=25)
    return 4 * time_median(lambda: forest.fit(X, Surv.from_arrays(event, time)), 1)[0]


def measure_rates(train, row_count, epochs):
    """Return training rows per second of wall time and of CPU time. A sixth of the rows are for validation."""
    start = np.array([perf_counter(), process_time()])
    train(epochs)
    return row_count * 5 / 6 * epochs / ([perf_counter(), process_time()] - start)


def measure_peer_rates(build_trainer, device, epochs, X, *arguments):
    train = build_trainer(device, X, *arguments)
    train(1)  # warm-up
    return measure_rates(train, len(X), epochs)


def build_torch_network(width, has_codes, hidden, outputs):
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(width, hidden[0])
            self.bag = nn.EmbeddingBag(CODE_COUNT, hidden[0], mode="sum") if has_codes else None
            if has_codes:
                nn.init.normal_(self.bag.weight, std=0.01)
            layers = (nn.Linear(*shape) for shape in pairwise((*hidden, outputs)))
            self.rest = nn.Sequential(*(part for layer in layers for part in (nn.ReLU(inplace=True), layer)))

        def forward(self, x, bag=None):
            return self.rest(self.first(x) if bag is None else self.first(x) + self.bag(bag))

    return Network()


def prepare_inputs(X, codes, time, event, bins):
    """The inputs and the binned outcome, for training and for validation."""
    inputs = [np.c_[np.nan_to_num(X), np.isnan(X)].astype("float32"), *([] if codes is None else [codes])]
    position = time / time.max() * (bins - 1)
    target = np.where(event, np.ceil(position), np.floor(position)).astype(int), event.astype("float32")
    is_validation = np.arange(len(time)) % 6 == 0
    return [
        [tuple(part[rows] for part in parts) for parts in (inputs, target)] for rows in (~is_validation, is_validation)
    ]


def build_pycox_trainer(device, X, codes, time, event, hidden, bins, batch_size):
    import torchtuples as tt
    from pycox.models import PMF

    training, validation = prepare_inputs(X, codes, time, event, bins)

    def train(epochs):
        network = build_torch_network(2 * X.shape[1], codes is not None, hidden, bins)
        model = PMF(network, tt.optim.RMSprop(1e-3), device=device)
        model.fit(*training, batch_size, epochs, verbose=False, val_data=validation)

    return train


def build_torch_trainer(device, X, codes, time, event, hidden, bins, batch_size, uses_cuda_graph=False):
    """A plain loop over tensors in the device's memory, with no loader. Its RMSProp has momentum, as outlast's has.

    With `uses_cuda_graph`, the step is captured once and replayed, which needs batches of equal size.
    """
    import torch

    training, validation = (
        [torch.as_tensor(part, device=device) for part in (*inputs, *target)]
        for inputs, target in prepare_inputs(X, codes, time, event, bins)
    )
    is_later = torch.ones(bins, bins + 1, device=device).triu(1)
    network = build_torch_network(2 * X.shape[1], codes is not None, hidden, bins + 1).to(device)
    optimiser = torch.optim.RMSprop(network.parameters(), 1e-4, alpha=0.9, momentum=0.9, capturable=uses_cuda_graph)

    def compute_loss(*parts):
        *inputs, index, event = parts
        mass = network(*inputs).softmax(1)
        likelihood = torch.where(event > 0, mass.gather(1, index[:, None])[:, 0], (mass * is_later[index]).sum(1))
        return -(likelihood + 1e-12).log().mean()

    def run_step(rows):
        optimiser.zero_grad()
        compute_loss(*(part[rows] for part in training)).backward()
        optimiser.step()

    step = capture_cuda_graph(run_step, torch.arange(batch_size, device=device)) if uses_cuda_graph else run_step

    def train(epochs):
        for _ in range(epochs):
            for rows in torch.randperm(len(training[0]), device=device).split(batch_size):
                step(rows)
            with torch.no_grad():
                batches = zip(*(part.split(batch_size) for part in validation), strict=True)
                assert np.isfinite(sum(compute_loss(*parts) for parts in batches).item())

    return train


def capture_cuda_graph(function, argument):
    """Return a function that copies its tensor into `argument` and replays the kernels of `function(argument)`."""
    import torch

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # lazy initialisation cannot be captured
        for _ in range(3):
            function(argument)
    with torch.cuda.graph(graph, stream=stream):
        function(argument)

    def replay_graph(value):
        argument.copy_(value)
        graph.replay()

    return replay_graph
