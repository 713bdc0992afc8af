"""The options that every part receives from the command line and the environment."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

DATA_DIRECTORY = Path(os.environ.get("OUTLAST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@dataclass(frozen=True)
class Options:
    """A `study_count` of None stands for the part's default. `only` is a regular expression."""

    study_count: int | None = None
    only: str = ""
    seed: int = 0

    def is_selected(self, name):
        return re.search(self.only, name) is not None

    def select_items(self, mapping):
        return [(name, value) for name, value in mapping.items() if self.is_selected(name)]
