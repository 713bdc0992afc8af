"""Format 3 to 4: the records of the Ising and Potts models."""

from outlast.io.model_files.migrations.format3 import RecordMigrations, migrate_notes, rename_keys

RECORD_MIGRATIONS: RecordMigrations = frozendict(
    IsingModel=migrate_notes(rename_keys(law="parameters", samples="sample_count")),
    PottsModel=migrate_notes(rename_keys(law="parameters", samples="sample_count", sequences="sequence_count")),
)
