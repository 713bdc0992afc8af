"""The split of each subject in a MEDS data set: from the split file, or else from the directory of their shard."""

import re
from collections.abc import Sequence

import pyarrow as pa

from outlast.ehr.engines import Engine
from outlast.ehr.engines.remote import AnyPath, get_relative_path
from outlast.ehr.records import select_people
from outlast.ehr.sql import build_union
from outlast.errors import format_list

_SPLIT_ALIASES = frozendict(
    train=("train", "training"),
    tuning=("tuning", "tune", "validation", "validate", "valid", "val", "dev", "devel", "development"),
    held_out=("heldout", "holdout", "test", "testing"),
)


def group_shards_by_split(shards: Sequence[AnyPath], data_directory: AnyPath) -> dict[str, list[AnyPath]]:
    """Group `shards` by the split in their path. If any path has one, other subdirectories are splits too."""
    groups: dict[str, list[AnyPath]] = {}
    for shard in shards:
        names = get_relative_path(shard, data_directory).with_suffix("").parts
        if name := next(filter(_get_standard_split, names), names[0] if len(names) > 1 else None):
            groups.setdefault(name, []).append(shard)
    return groups if any(map(_get_standard_split, groups)) else {}


def assign_splits(engine: Engine, split_view: str | None, shard_views: dict[str, str], notes: list[str]) -> str | None:
    """Return the view for `Records.people`, or None if the data set has no splits.

    `split_view` has the split file's (subject_id, split), and takes precedence. `shard_views` has a view with
    `subject_id` for each split name in the shards' paths.
    """
    queries = [] if split_view is None else [f"SELECT subject_id, split FROM {split_view} WHERE split IS NOT NULL"]
    if shard_views:
        columns = {"position": range(len(shard_views)), "split": list(shard_views)}
        lookup = engine.create_lookup(columns, position=pa.int32(), split=pa.string())
        subjects = build_union(
            [f"SELECT DISTINCT subject_id, {k} AS position FROM {view}" for k, view in enumerate(shard_views.values())]
        )
        anti_join = f"ANTI JOIN ({queries[0]}) USING (subject_id)" if queries else ""
        queries.append(f"SELECT subject_id, split FROM ({subjects}) JOIN {lookup} USING (position) {anti_join}")
    if not queries:
        return None
    assignments = engine.create_table(build_union(queries))
    names = engine.fetch_column(f"SELECT DISTINCT split FROM {assignments}")
    if unknown := sorted(name for name in names if _get_standard_split(name) is None):
        notes.append(f"Subjects in the splits {format_list(unknown)} are held out.")
    columns = {"split": names, "standard": [_get_standard_split(name) or "held_out" for name in names]}
    lookup = engine.create_lookup(columns, split=pa.string(), standard=pa.string())
    return engine.create_view(select_people(f"{assignments} JOIN {lookup} USING (split)", split="standard"))


def _get_standard_split(name: str) -> str | None:
    """Letter case, punctuation, a shard number and Hive's "split=" are ignored."""
    name = re.sub(r"^split=|[\W_\d]", "", name.lower())
    return next((split for split, aliases in _SPLIT_ALIASES.items() if name in aliases), None)
