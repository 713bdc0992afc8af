"""Tables on disk: CSV, TSV, Excel and Parquet, and for reading also SAS, Stata and SPSS."""

from outlast.io.tables.reading import read_table
from outlast.io.tables.writing import format_csv, write_table

__all__ = ["format_csv", "read_table", "write_table"]
