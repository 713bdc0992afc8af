"""Volcano, Manhattan and QQ plots."""

import io
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy import stats
from support import assert_close

import outlast as ol
from outlast.inference.estimates import adjust_false_discovery
from tests.inference.test_posterior_results import NAMES, attach_posterior


@pytest.fixture
def ax():
    figure = Figure(layout="constrained")
    FigureCanvasAgg(figure)
    return figure.subplots()


def build_table(p, **columns):
    p = np.array(p)
    columns = {"p": p, "p_adjusted": adjust_false_discovery(p), "coef_per_sd": stats.norm.isf(p / 2) / 10} | columns
    return pd.DataFrame(columns, index=[f"g{index}" for index in range(len(p))])


def get_threshold(ax):
    return 10 ** -next(line for line in ax.lines if line.get_linestyle() == "--").get_ydata()[0]


def list_texts(texts):
    return [text.get_text().strip() for text in texts]


def test_volcano_of_a_model_and_of_a_screen(ax):
    study = ol.simulate.cox_study(300, 8)
    X = study.X * np.arange(1, 9)
    model = ol.Parametric(correction=None).fit(X, study.y)
    assert ol.plots.volcano(model, ax=ax) is ax
    assert_close(ax.lines[0].get_data(), [model.coef_ * X.std(axis=0), -np.log10(model.summary()["p"][1:])])
    assert ax.get_xlabel() == "Log time ratio per standard deviation"
    table = ol.screen(X, study.y)
    ax = ol.plots.volcano(table, most=2, ax=Figure().subplots())
    assert_close(ax.lines[0].get_xdata(), table["coef_per_sd"])
    assert list_texts(ax.texts) == list(table[table["discovery"]].nsmallest(2, "p").index)


@pytest.mark.parametrize(
    ("p", "expected"), [([0.0, 0.02, 0.5, 0.9], 0.05 * 2 / 4), ([0.1, 0.2, 0.5, 0.9, np.nan], 0.05 / 4)]
)
def test_threshold_is_that_of_benjamini_and_hochberg(ax, p, expected):
    assert_close(get_threshold(ol.plots.volcano(build_table(p), ax=ax)), expected)


def test_labels_stay_inside_the_axes_as_text_and_do_not_overlap(ax):
    table = build_table(np.geomspace(1e-9, 1e-8, 25)).rename(index=lambda name: f"_$\\frac$ {name}")
    ol.plots.volcano(table, most=25, ax=ax).figure.canvas.draw()
    boxes = [Text.get_window_extent(text) for text in ax.texts if text.get_visible()]
    assert len(boxes) >= 8
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert all(ax.bbox.contains(*corner) for box in boxes for corner in box.get_points())


def test_a_credible_set_is_one_diamond_and_one_label(ax):
    study = ol.simulate.cox_study(80, 8)
    model = ol.Cox(blocks={"rna": "g*"}, penalty="spike-slab").fit(pd.DataFrame(study.X, columns=NAMES), study.y)
    ol.plots.manhattan(attach_posterior(model), ax=ax)
    assert_close(next(line for line in ax.lines if line.get_marker() == "D").get_xydata(), [[4, 4]])
    assert list_texts(ax.texts) == ["g2 +1", "g3", "arm"]
    assert list_texts(ax.get_legend().get_texts()) == ["other", "rna", "Discovery", "Credible set", "FDR 5%"]
    assert_close(get_threshold(ax), 0.05 * 3 / 7)


def test_chromosomes_are_in_natural_order_and_a_peak_has_one_label(ax):
    positions = pd.DataFrame(
        {
            "chromosome": ["chrX", "chr10", "chr2", "2", "chr2", "chr10", "chrX", "MT"],
            "position": [1, 5, 900, 901, 1, 800, 700, 3],
        },
        index=[f"g{index}" for index in range(8)],
    )
    table = build_table([0.5, 0.5, 1e-5, 1e-6, 1e-4, 0.5, 0.5, 0.5, 0.5])
    ol.plots.manhattan(table, positions=positions[::-1], ax=ax)
    assert list_texts(ax.get_xticklabels())[:3] == ["2", "10", "X"]
    assert list_texts(ax.texts) == ["g3", "g4"]
    assert_close(ax.texts[0].xy[0] - ax.texts[1].xy[0], 900)
    assert sum(len(line.get_xdata()) for line in ax.lines[:2]) == 9
    joined = ol.plots.manhattan(table.join(positions), ax=Figure().subplots())
    assert_close(joined.lines[0].get_xydata(), ax.lines[0].get_xydata())


def test_qq_plot_has_the_null_band_and_the_inflation_factor(ax):
    table = build_table(stats.chi2.sf(1.5 * stats.chi2.ppf(np.arange(1, 100) / 100, 1), 1))
    ol.plots.qq(table, ax=ax)
    assert_close(ax.lines[1].get_xydata()[0], [2, -np.log10(table["p"].min())])
    assert_close(ax.collections[0].get_paths()[0].vertices[:, 1].max(), -np.log10(1 - 0.975 ** (1 / 99)))
    assert ax.texts[0].get_text().endswith("= 1.50")
    table.attrs["inflation_factor"] = 1.2
    assert ol.plots.qq(table, ax=Figure().subplots()).texts[0].get_text().endswith("= 1.20")


@pytest.mark.parametrize("plot", [ol.plots.volcano, ol.plots.manhattan, ol.plots.qq])
def test_many_points_give_a_small_vector_file(ax, plot):
    stream = io.BytesIO()
    plot(build_table(np.random.default_rng(0).random(100_000)), ax=ax).figure.savefig(stream, format="svg")
    assert stream.tell() < 300_000


def test_invalid_input_is_named(ax):
    study, table = ol.simulate.cox_study(60, 4), build_table([0.1, 0.2])
    positions = pd.DataFrame({"chromosome": 1, "position": [1, 2]}, index=table.index)
    for source, options, message in [
        (ol.Cox(penalty="ridge").fit(study.X, study.y), {}, "no p-values to plot"),
        (ol.Cox().fit(study.X, study.y), {"part": 1}, "leave out part="),
        (table[["p"]], {}, "or the table from screen"),
        (table, {"q": 5}, "q must"),
        (table, {"positions": positions.reset_index()}, "indexed by covariate name"),
        (table, {"positions": positions.set_axis(["g0", "g0"])}, "several rows for 'g0'"),
        (table, {"positions": positions.assign(position=["1", "2p"])}, "is not for 'g1'"),
    ]:
        with pytest.raises(ol.InputError, match=message):
            ol.plots.manhattan(source, ax=ax, **options)
