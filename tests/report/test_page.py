"""The report, as text and as a real browser lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import SUPPORT_LEAKY_COLUMNS, fit_table_a, get_data_file, skip_unavailable

import outlast as ol
from outlast.report.cohort import describe_cohort

SCRIPT = "<script>alert(1)</script>"

# Lists what is cut off or overlaps. Each image is put into the page itself, so that its text can be measured.
INSPECTOR = """<script>
const defects = [];
for (const box of [document.documentElement, ...document.querySelectorAll(".scrollable, td, th, p")])
  if (box.scrollWidth > box.clientWidth + 1) defects.push("cut off: " + box.textContent.slice(0, 60));
for (const image of [...document.images]) {
  const holder = document.createElement("div");
  holder.innerHTML = new TextDecoder().decode(Uint8Array.from(atob(image.src.split(",")[1]), c => c.charCodeAt(0)));
  document.body.append(holder);
  const frame = holder.querySelector("svg").getBoundingClientRect();
  const texts = [...holder.querySelectorAll("text")].map(text => [text.textContent, text.getBoundingClientRect()]);
  texts.forEach(([words, a], i) => {
    if (a.left < frame.left - 1 || a.right > frame.right + 1 || a.top < frame.top - 1 || a.bottom > frame.bottom + 1)
      defects.push("outside its image: " + words);
    for (const [others, b] of texts.slice(0, i))
      if (Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
          && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2) defects.push(words + " overlaps " + others);
  });
}
window.inspection = {defects, images: document.images.length, width: innerWidth};
</script>"""


def inspect_in_browser(pages, directory):
    """`pages` are by width. Each gets a frame in one window, since the browser is slow to start."""
    browser = (
        shutil.which("chromium") or shutil.which("chromium-browser") or skip_unavailable("Chromium is not installed")
    )
    file = directory / "inspected.html"
    text = (
        "<script>onload = () => document.title = JSON.stringify(Array.from(frames, frame => frame.inspection))</script>"
    )
    for width, page in pages.items():
        inspected = re.sub(r"<meta http-equiv.*?>", "", page).replace("</body>", INSPECTOR + "</body>")
        text += f'<iframe width="{width}" height="900" srcdoc="{html.escape(inspected)}"></iframe>'
    file.write_text(f'<!doctype html><meta charset="utf-8">{text}', encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --hide-scrollbars --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [browser, *flags.split(), f"--user-data-dir={directory / 'profile'}", file.as_uri()]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", output)[1]))


def write_long_labels_table(columns):
    study = ol.simulate.cox_study(500, columns, signal=1.5, effects=3)
    names = [
        SCRIPT,
        "a very long name for a covariate, " * 3 + "W" * 60,
        "$cost$",
        *(f"gene {j}" for j in range(3, columns)),
    ]
    table = pd.DataFrame(study.X, columns=names).assign(time=study.y.time * 3650, event=study.y.event)
    table.assign(site=np.resize(["=north", "a site whose name goes on and on and on", "<b>"], 500)).to_csv(
        "t.csv", index=False
    )
    return "t.csv --time time --event event --strata site"


@pytest.mark.parametrize("case", ["nki70", "support2", "ridge", 3, 300])
def test_nothing_overlaps_or_is_cut_off(case, run_cli, tmp_path):
    real = {
        "nki70": ("nki70/nki70.csv", "--time time --event event --drop pid"),
        "support2": (
            "support2/support2.csv.gz",
            f"--time d.time --event death --imputations 5 --drop {SUPPORT_LEAKY_COLUMNS}",
        ),
        "ridge": ("nsbcd/nsbcd.csv", "--time time --event event --drop pid"),
    }
    arguments = (
        [get_data_file(real[case][0]), *real[case][1].split()]
        if case in real
        else write_long_labels_table(case).split()
    )
    result = run_cli("fit", *arguments, "--report", "page.html")
    assert (result.status, result.err) == (0, "")
    page = Path("page.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert case in real or html.escape(SCRIPT) in page
    printed = page.replace("@media print", "@media all")
    pages = {1000: page, 688: printed}  # the second is an A4 sheet less its margins
    for width, inspection in zip(pages, inspect_in_browser(pages, tmp_path), strict=True):
        assert inspection["width"] == width
        assert inspection["defects"] == []
        assert inspection["images"] >= 5


@pytest.mark.parametrize(
    ("options", "roles", "expected", "unexpected"),
    [
        ({"correction": "auto"}, {}, ["replica theory", "pooled by Rubin", "x (1)", "1 (6.2%)"], "bootstrap"),
        (
            {"missing": "drop", "ties": "breslow"},
            {"strata": "stratum"},
            ["excluded 1 row", "Breslow", "stratified by stratum"],
            "replica theory (Coolen",
        ),
        (
            {"correction": "auto", "periods": {"x": [6]}, "missing": "indicator"},
            {"sample_weight": "weight"},
            ["bootstrap", "sandwich", "change at time 6"],
            "imputed",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
def test_the_text_says_what_was_done(table_a, tmp_path, options, roles, expected, unexpected):
    table_a.loc[3, "x"] = np.nan
    model = fit_table_a(table_a, ["x", "group", *roles.values()], fit=roles, **options)
    ol.write_report(
        model, table_a[["x", "group", *roles.values()]], ol.Outcome(table_a.time, table_a.event), tmp_path / "page.html"
    )
    page = html.unescape((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert [text for text in expected if text not in page] == []
    assert unexpected not in page
    assert len(set(re.findall(r"imputed (\d+) times", page))) == ("missing" not in options)  # notes and methods agree


@pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
@pytest.mark.parametrize("has_ages", [False, True])
def test_an_age_limit_is_claimed_only_if_it_was_applied(has_ages):
    events = pd.DataFrame({"subject_id": [1, 1, 2, 2], "time": ["2020-01-05", "2020-06-05"] * 2, "code": list("abac")})
    if has_ages:
        events.loc[4], events.loc[5] = ([subject, "1950-01-01", "MEDS_BIRTH"] for subject in (1, 2))
    cohort = ol.ehr.patient_months(ol.ehr.read_events(events), "b", 0, horizon="2 years")
    assert ("aged 18 or more" in describe_cohort(cohort)) == has_ages
    assert cohort.attrition["step"].str.contains("under 18").any() == has_ages
    assert "for at most 2 years" in describe_cohort(cohort)


def test_start_stop_rows(run_cli):
    options = "--entry tstart --time tstop --event status --subject id --formula treat+age --report page.html"
    assert run_cli("fit", get_data_file("r_survival/cgd.csv"), *options.split()).status == 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert "keeping each of 128 patients" in page
    assert "with recurrent events" in page


def test_other_data_are_refused(table_a, tmp_path):
    with pytest.raises(ol.InputError, match="use evaluate"):
        ol.write_report(
            fit_table_a(table_a), table_a, ol.Outcome(table_a.time + 1, table_a.event), tmp_path / "page.html"
        )


def test_a_notebook_shows_a_short_table():
    study = ol.simulate.cox_study(200, 30, effects=1)
    model = ol.Cox().fit(pd.DataFrame(study.X, columns=[SCRIPT, *map(str, range(29))]), study.y)
    output = model._repr_mimebundle_()["text/html"]
    assert output.count("<tr>") == 11
    assert html.escape(SCRIPT) in output
    assert "<script" not in output
    assert "survival" in ol.KaplanMeier().fit(study.y)._repr_html_()
    assert "Cox()" in ol.Cox()._repr_html_()
