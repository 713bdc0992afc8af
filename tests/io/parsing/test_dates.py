"""Follow-up computed from columns of dates."""

import pandas as pd
import pytest

import outlast as ol

START = pd.Series(pd.to_datetime(["2020-02-01", "2019-12-25", "1968-03-04"]), name="diagnosed")
END = pd.Series(pd.to_datetime(["2020-03-01", "2020-01-02", "1972-03-04"]), name="last seen")
DAYS = [29, 8, 4 * 365 + 1]


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d%b%Y", "%d-%b-%Y", "%B %d, %Y",
        "%d %B %Y", "%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%d%b%Y:%H:%M:%S",
    ],
)  # fmt: skip
def test_text_dates_are_parsed(date_format):
    y = ol.Outcome.from_dates(START.dt.strftime(date_format), END.dt.strftime(date_format).str.upper(), [1, 0, 1])
    assert y.time.tolist() == DAYS


def test_date_types_units_entry_and_causes():
    compact = START.dt.strftime("%Y%m%d").astype(float)
    for start in (START, START.dt.date, START.dt.tz_localize("UTC"), START.to_numpy("datetime64[D]"), compact):
        assert ol.Outcome.from_dates(start, END, [1, 0, 1]).time.tolist() == DAYS
    y = ol.Outcome.from_dates(START, END, [2, 0, 1], entry=START + pd.Timedelta("7D"), unit="Week", competing=True)
    assert (y.entry.tolist(), y.time[0], y.causes, y.source.time) == ([1, 1, 1], 29 / 7, ("1", "2"), "weeks")
    assert ol.Outcome.from_dates(START, END, [1, 0, 1], unit="years").time[2] == 4
    assert ol.Outcome.from_dates(["2020-01-01 23:30+02:00"], ["1 Jan 2020 11:00 PM"], [1], unit="hours").time == 1.5


@pytest.mark.parametrize("separator", "/.-")
def test_day_and_month_are_never_guessed(separator):
    dates = [["01/02/2020".replace("/", separator)], ["01/03/2020".replace("/", separator)], [1]]
    with pytest.raises(ol.InputError, match="'start' has '01.02.2020' in row 1.*--day-first or --month-first"):
        ol.Outcome.from_dates(*dates)
    assert [ol.Outcome.from_dates(*dates, day_first=first).time[0] for first in (True, False)] == [29, 1]


@pytest.mark.parametrize(
    ("end", "options", "message"),
    [
        (["25/03/2021", "03/25/2021"], {}, "row 1, with the day first, but .* row 2, with the month first"),
        (["01/03/2021", "03/25/2021"], {"day_first": True}, "row 2; the day was said to come first"),
        (["2021-01-01", "13/02/21"], {}, "'13/02/21' in row 2.*four digits"),
        (["2021-01-01", "2021-02-30"], {}, "'2021-02-30' in row 2"),
        (["2021-01-01", "2021-02"], {}, "'2021-02' in row 2"),
        (["2021-01-01", "9999-12-31"], {}, "'9999-12-31' in row 2"),
        (["2021-01-01", None], {}, "'end' has no date in row 2"),
        (["2021-01-01", "2019-01-01"], {}, "'end' is before 'start' in row 2"),
        ([2021, 44197], {}, "'2021' in 2 rows.*--time"),
        (["2021-01-01"] * 2, {"entry": ["2020-06-01", "2021-01-01"]}, "'entry' is at or after 'end' in row 2"),
        (["2021-01-01"] * 2, {"unit": "moons"}, "unit of time"),
    ],
)
def test_invalid_dates_are_rejected(end, options, message):
    with pytest.raises(ol.InputError, match=message):
        ol.KaplanMeier().fit(ol.Outcome.from_dates(["2020-01-01"] * 2, end, [1, 0], **options))
