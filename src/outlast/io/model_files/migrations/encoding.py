"""Format 3 to 4: the records of the encoder and the outcome's columns."""

from outlast.io.model_files.migrations.format3 import RecordMigrations, rename_keys

RECORD_MIGRATIONS: RecordMigrations = frozendict(
    Encoder=rename_keys(named="has_names", stand_ins="fill_values"),
    Filler=rename_keys(spread="covariance_or_factor", rows="row_count"),
)
