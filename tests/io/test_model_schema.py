"""The code must write exactly the checked-in schema."""

from outlast.io.model_files import FORMAT_VERSION
from tests.io.model_schema import SCHEMA_PATH, format_schema

INSTRUCTIONS = f"""A saved field, option or network attribute changed, which breaks format {FORMAT_VERSION}.
- To rename it in the code only, keep its key: `new_name: Annotated[OldType, FileKey("old_name")]`.
- To change the file, raise FORMAT_VERSION (unless no release has written this version), add a migration to
  outlast.io.model_files.migrations, and run `python tests/io/model_schema.py`."""


def test_saved_records_match_the_schema():
    assert format_schema().splitlines() == SCHEMA_PATH.read_text().splitlines(), INSTRUCTIONS
