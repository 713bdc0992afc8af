"""The values that a user declares missing, as SQL conditions."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from outlast.ehr.durations import parse_time
from outlast.io.parsing.columns import MISSING_MARKERS, MISSING_WORDS
from outlast.io.parsing.missing_codes import NO_CODES, MissingDeclaration


@dataclass(frozen=True)
class MissingMarkers:
    """A numeric marker matches values in any notation, but never an id or a code. Other text matches a whole cell.

    A marker of the form COLUMN=VALUE applies to one column.
    """

    markers: tuple[str, ...] = ()

    @classmethod
    def parse(cls, *declarations: object) -> MissingMarkers:
        """Combine declarations in any form that `read_table` takes as `missing_values`."""
        entries = (entry for declaration in declarations for entry in MissingDeclaration.parse(declaration).entries)
        return cls(tuple(entry for entry in entries if entry != NO_CODES))

    def check_columns(self, column_names: Iterable[str]) -> None:
        MissingDeclaration(self.markers).require_columns(list(dict.fromkeys(filter(None, column_names))))

    def select_column(self, name: str) -> MissingMarkers:
        """Return the markers that apply to the column `name`, without their COLUMN= prefix."""
        return MissingMarkers(
            tuple(code for code in MissingDeclaration(self.markers).get_codes(name) if code != NO_CODES)
        )

    @property
    def numbers(self) -> list[float]:
        return [float(marker) for marker in self.markers if _is_number(marker)]

    def to_options(self) -> dict[str, list[str]]:
        """Return the reader's argument, for `Records.reading`."""
        return {"missing_values": list(self.markers)} if self.markers else {}

    def mask_texts(self, cell: str, with_conventional: bool) -> str:
        """Return SQL for `cell`, or null if it is a text marker. Markers enter the query only as hexadecimal digits.

        `with_conventional` also masks the markers that every table reader knows, such as [Not Available].
        """
        texts = [marker for marker in self.markers if not _is_number(marker)]
        texts += sorted(MISSING_MARKERS - MISSING_WORDS) if with_conventional else []
        if not texts:
            return cell
        lengths = ", ".join(map(str, sorted(set(map(len, texts)))))  # the length test skips hex() for most cells
        literals = ", ".join(f"'{text.lower().encode().hex().upper()}'" for text in texts)
        return f"CASE WHEN length({cell}) NOT IN ({lengths}) OR hex(lower({cell})) NOT IN ({literals}) THEN {cell} END"

    def match_numbers(self, number: str) -> str:
        """MEDS stores 32-bit floats, so `number` is compared at that precision too."""
        numbers = [value for marker in self.numbers for value in (marker, float(np.float32(marker)))]
        return _is_in(number, [f"{value:.17e}" for value in numbers])

    def match_dates(self, seconds: str) -> str:
        dates = [marker for marker in self.markers if re.fullmatch(r"\d{4}-\d\d-\d\d", marker)]
        return _is_in(seconds, [str(parse_time(date, "missing_values", None)) for date in dates if date >= "1850"])


def _is_in(expression: str, literals: list[str]) -> str:
    return f"coalesce({expression} IN ({', '.join(literals)}), false)" if literals else "false"


def _is_number(text: str) -> bool:
    """Whether `text` is a number in the range of a 32-bit float."""
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)) and abs(float(text)) < 1e38
