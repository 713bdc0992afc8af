"""The date at which a set of records ends, and past which a date such as 2099-12-31 is a placeholder."""

import time
from typing import NamedTuple

from outlast.ehr.records import Records
from outlast.ehr.sql import build_union
from outlast.io.parsing.dates import SECONDS_PER_YEAR

MAX_GAP = 5 * SECONDS_PER_YEAR  # a future record this long after all the others has a wrong date
MAX_FOLLOW_UP = (
    2 * SECONDS_PER_YEAR
)  # how far deaths and observation periods may pass the last record of a shifted calendar


class DataEnd(NamedTuple):
    """In seconds. `last` is the latest real date, and any date after `limit` is a placeholder."""

    last: int
    limit: int


def find_data_end(records: Records, record_counts: str, deaths: str) -> DataEnd | None:
    """Return None for numeric times, which have no placeholders, and for records without a dated contact.

    `record_counts` is the view from `select_record_counts`, and `deaths` the query from `select_deaths`.
    """
    if records.unit is not None:
        return None
    query = f"SELECT max(time) FROM {record_counts} WHERE is_contact GROUP BY floor(time / {SECONDS_PER_YEAR})"
    yearly_maxima = sorted(records.engine.fetch_column(query))
    if not yearly_maxima:
        return None
    now = int(time.time())
    last = yearly_maxima[0]
    for later in yearly_maxima[1:]:
        # De-identification may shift the whole calendar into the future, where a gap is no evidence of an error.
        if later <= now or later - last <= MAX_GAP or yearly_maxima[0] > now:
            last = later
    limit = now if last <= now else int(last + MAX_FOLLOW_UP)
    ends = [f"SELECT time FROM ({deaths})"]
    if records.spans is not None:
        ends.append(f"SELECT span_end AS time FROM {records.spans}")
    [last_end] = records.engine.fetch_column(f"SELECT max(time) FROM ({build_union(ends)}) WHERE time <= {limit}")
    return DataEnd(last if last_end is None else max(last, last_end), limit)
