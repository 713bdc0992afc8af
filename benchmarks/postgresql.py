"""Time and peak memory of `read_omop` on a temporary PostgreSQL server whose vocabulary has six million concepts.

python -m benchmarks.postgresql [MEASUREMENT_COUNT]
"""

import resource
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from postgresql_server import start_server

from outlast import ehr

SCRIPT = """
    CREATE UNLOGGED TABLE person AS SELECT n AS person_id, 1950 AS year_of_birth, 8507 AS gender_concept_id
        FROM generate_series(0, 99999) n;
    CREATE UNLOGGED TABLE measurement AS SELECT n % 100000 AS person_id,
        DATE '2010-01-01' + n % 3001 AS measurement_date, 1 + n % 4999 AS measurement_concept_id,
        n % 997 * 0.1 AS value_as_number FROM generate_series(1, {count}) n;
    CREATE UNLOGGED TABLE concept AS SELECT n AS concept_id, 'concept ' || n AS concept_name, 'LOINC' AS vocabulary_id,
        CAST(n AS text) AS concept_code FROM generate_series(1, 6000000) n;
    ANALYZE"""

if __name__ == "__main__":
    measurement_count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000
    with start_server() as server:
        server.execute(SCRIPT.format(count=measurement_count))
        start = time.process_time()
        records = ehr.read_omop(server.build_url())
        seconds = time.process_time() - start
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    concept_count = records.engine.count_rows(records.concepts)
    print(
        f"{measurement_count:,} records: {seconds:.0f} CPU seconds, {peak_mb:.0f} MB, {concept_count:,} concepts read"
    )
