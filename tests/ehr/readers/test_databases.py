import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import duckdb
import pandas as pd
import pytest
from postgresql_server import PASSWORD, start_server
from synthetic_records import assert_cohorts_equal, generate_records, write_omop

from outlast import ehr, read_table
from outlast.ehr.readers.postgresql import PostgreSQL
from outlast.ehr.readers.postgresql_url import parse_url
from outlast.ehr.readers.tables import Field
from outlast.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::outlast.errors.OutlastWarning")
SECRETS = ("s3cr3t", "w0rd")  # the parts of PASSWORD that percent-encoding leaves unchanged
VOCABULARY = {
    "concept": pd.DataFrame(
        {"concept_id": [100, 101, 102, 7, 8], "concept_name": list("abcde"), "vocabulary_id": "SNOMED"}
    ).assign(concept_code=list("12345")),
    "concept_ancestor": pd.DataFrame({"ancestor_concept_id": [7, 7, 8], "descendant_concept_id": [100, 101, 9]}),
}


@pytest.fixture(scope="module")
def omop_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("omop")


@pytest.fixture(scope="module")
def server(omop_directory):
    """The schemas cdm and vocabulary have the tables of `omop_directory`."""
    tables = write_omop(generate_records(), omop_directory)
    for name, table in VOCABULARY.items():
        table.to_csv(omop_directory / f"{name}.csv", index=False)
    with start_server() as server:
        server.load_tables(tables, "cdm")
        server.load_tables(VOCABULARY, "vocabulary")
        yield server


def fetch_events(records):
    query = f"SELECT subject_id, time, code, value, defect FROM {records.parts[0]} ORDER BY 1, 3"
    return [tuple(row.values()) for row in records.engine.fetch_table(query).to_pylist()]


def assert_no_secret(error):
    assert not any(secret in "".join(traceback.format_exception(error)) for secret in SECRETS)
    while error is not None:  # a logger may print a suppressed context too
        assert not any(secret in repr(error) for secret in SECRETS)
        error = error.__context__


def test_omop_gives_the_cohort_of_the_files(server, omop_directory):
    records = ehr.read_records(server.build_url(), schema="CDM")
    actual, expected = (ehr.patient_months(source, "concept:7") for source in (records, ehr.read_omop(omop_directory)))
    assert expected.rows["event"].sum() > 10
    assert_cohorts_equal(actual, expected)
    pd.testing.assert_frame_equal(actual.attrition, expected.attrition)
    assert (actual.vocabulary, actual.notes) == (expected.vocabulary, expected.notes)
    # Only the concepts in the records, and their ancestors, leave the server.
    assert sorted(records.engine.fetch_column(f"SELECT concept FROM {records.concepts}")) == ["100", "101", "102", "7"]
    assert records.engine.count_rows(records.ancestors) == 2
    assert not any(secret in repr(vars(records)) for secret in SECRETS)


def test_cohort_definition_gives_the_cohort_of_the_files(server, omop_directory):
    actual, expected = (
        ehr.build_cohort(records, "concept:7", index=ehr.Criterion("concept:102", min_count=2), washout="30 days")
        for records in (ehr.read_omop(server.build_url(), schema="cdm"), ehr.read_omop(omop_directory))
    )
    assert len(expected) > 10
    assert_cohorts_equal(actual, expected)
    pd.testing.assert_frame_equal(actual.attrition, expected.attrition)


def test_further_table_is_opened_on_demand(server):
    server.load_tables({"cohort": pd.DataFrame({"subject_id": [1, 2]})}, "results")
    records = ehr.read_omop(server.build_url(), schema="cdm")
    (table,) = records.open_table("cohort", {"subject_id": Field("id", ("subject_id",))})
    assert records.engine.count_rows(table.view) == 2
    assert records.open_table("absent", {}) == []


def test_cohort_table_is_named_with_its_schema(server, omop_directory):
    files = ehr.read_omop(omop_directory)
    rows = ehr.build_cohort(files, "concept:7", index="concept:102").rows
    table = pd.DataFrame({"subject_id": rows["subject_id"], "cohort_start_date": rows["index_time"].dt.date})
    server.load_tables({"study": table.assign(cohort_definition_id=rows.index % 2)}, "atlas")
    server.execute("CREATE SCHEMA stale;\nCREATE TABLE stale.study AS SELECT * FROM atlas.study LIMIT 0")
    records = ehr.read_omop(server.build_url(), schema="cdm")
    actual = ehr.build_cohort(records, "concept:7", "atlas.study", cohort_definition_id=1)
    assert_cohorts_equal(actual, ehr.build_cohort(files, "concept:7", table[1::2]))
    for name, message in {"stale.study": "'stale.study' has no rows", "study; --": "no table 'study; --'"}.items():
        with pytest.raises(InputError, match=message):
            ehr.build_cohort(records, "concept:7", name, cohort_definition_id=1)


@pytest.mark.parametrize("read", [read_table, ehr.open_cohort])
def test_url_given_as_a_path_is_not_quoted(server, read):
    with pytest.raises(InputError, match="not a local path") as caught:
        read(server.build_url())
    assert_no_secret(caught.value)


def test_column_types(server):
    server.execute("""
        CREATE SCHEMA "Types";
        CREATE DOMAIN "Types".result AS numeric;
        CREATE TABLE "Types".raw ("ID" numeric(21, 2), "TIME" timestamptz, "CODE" char(5), "VALUE" "Types".result);
        INSERT INTO "Types".raw VALUES (9007199254740993, '1970-01-02 09:00+09', 'a', 1.234),
            (9007199254740993, 'infinity', 'b', 'NaN'), (9007199254740993, '1970-01-01 00:00+00', 'c', 1e400);
        CREATE MATERIALIZED VIEW "Types"."EVENTS" AS SELECT * FROM "Types".raw;
        CREATE VIEW "Types".dates AS SELECT 1 AS id, DATE '1970-01-03' AS date, 41071.0 AS code, 1 / n AS x
            FROM generate_series(0, 0) n
    """)  # selecting the column x would fail
    records = ehr.read_events(server.build_url(), tables=["events", "types.dates"])
    assert fetch_events(records) == [
        (1, 2 * 86_400, "41071", None, 0),
        (2**53 + 1, 86_400, "a", pytest.approx(1.234), 0),
        (2**53 + 1, None, "b", None, 2),
        (2**53 + 1, 0, "c", None, 1),
    ]


def test_names_are_not_executed_as_sql(server):
    name = "x\"; DROP TABLE cdm.death; --'"
    events = pd.DataFrame({"id": [1, 2], "days": [1, 2], name: [name, "b"]})
    people = pd.DataFrame({"id": [1, 2], "futime": [5.0, 9.0], "sex": ["M", "F"]})
    server.load_tables({name: events, "people": people}, name)
    options = {"code": name, "followed_until": "futime"}
    actual, expected = (
        ehr.patient_months(records, name, landmark=0)
        for records in (
            ehr.read_events(server.build_url(), schema=name, tables=name, subjects="people", **options),
            ehr.read_events(events, subjects=people, **options),
        )
    )
    assert actual.rows["event"].tolist() == [1, 0]
    assert_cohorts_equal(actual, expected)
    server.execute("SELECT count(*) FROM cdm.death")


def test_transaction_is_read_only(server):
    server.execute("""
        CREATE SEQUENCE counter;
        CREATE VIEW writing AS SELECT nextval('counter') AS id, 1 AS days, 'a' AS code""")
    with pytest.raises(InputError, match="read-only transaction"):
        ehr.read_events(server.build_url(), tables="writing")


def test_tables_come_from_one_snapshot(server, monkeypatch):
    row = pd.DataFrame({"id": [1], "days": [1], "code": ["a"]})
    server.load_tables({"first": row, "second": row}, "snapshot")
    open_table = PostgreSQL.open_table

    def open_and_insert(*arguments):
        table = open_table(*arguments)
        server.execute("INSERT INTO snapshot.second VALUES (2, 2, 'b')")
        return table

    monkeypatch.setattr(PostgreSQL, "open_table", open_and_insert)
    assert len(fetch_events(ehr.read_events(server.build_url(), schema="snapshot", tables=["first", "second"]))) == 2


def test_reloaded_table_does_not_appear_empty(server):
    server.load_tables({"reloaded": pd.DataFrame({"id": [1], "days": [1], "code": ["old"]})}, "etl")
    with ThreadPoolExecutor() as pool, server.connect() as connection, connection.cursor() as cursor:
        for statement in ("BEGIN", "TRUNCATE etl.reloaded", "INSERT INTO etl.reloaded VALUES (1, 1, 'new')"):
            cursor.execute(statement)
        future = pool.submit(ehr.read_events, server.build_url(), tables="reloaded")
        while not (future.done() or cursor.execute("SELECT count(*) FROM pg_locks WHERE NOT granted").fetchall()[0][0]):
            time.sleep(0.01)
        cursor.execute("COMMIT")
        assert fetch_events(future.result())[0][2] == "new"


def test_privileges(server):
    server.execute("""
        CREATE USER analyst PASSWORD 'analyst-password';
        CREATE TABLE restricted AS SELECT 1 AS id, 1 AS days, 'a' AS code, 5 AS value""")
    url = server.build_url(user="analyst", password="analyst-password")
    with pytest.raises(InputError, match="may not read the table 'public.restricted'"):
        ehr.read_events(url, tables="restricted")
    server.execute("GRANT SELECT (id, days, code) ON restricted TO analyst")
    assert "for lack of the privilege: 'value'" in ehr.read_events(url, tables="restricted").notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": "cmd"}, "no schema 'cmd' .* one of: .*'cdm'"),
        ({"schema": "vocabulary"}, "schema 'vocabulary' has no table 'person'"),
        ({"schema": "cdm", "vocabulary_schema": "cdm"}, "no table 'concept'"),
        ({"tables": "labs", "schema": "cdm"}, "no table 'labs'; its tables are .*'cdm.death'"),
        ({"format": "events"}, "Name the tables of events"),
        ({"format": "meds"}, "read_omop or read_events"),
    ],
)
def test_invalid_names(server, options, message):
    with pytest.raises(InputError, match=message) as error:
        ehr.read_records(server.build_url(), **options)
    assert_no_secret(error.value)


def test_lost_connection_leaves_no_cohort(server, run_cli):
    """A proxy closes the connection in the middle of a table, without a message from the server."""
    server.execute("CREATE VIEW many AS SELECT id, 1 AS days, 'a' AS code FROM generate_series(1, 1000000) id")

    def forward_bytes(source, target, limit):
        with suppress(OSError):
            while limit > 0 and (data := source.recv(1 << 16)):
                target.sendall(data)
                limit -= len(data)
            target.shutdown(socket.SHUT_RDWR)

    def run_proxy():
        for _ in range(2):  # the driver connects once to read the server's types
            with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", server.port)) as upstream:
                threading.Thread(target=forward_bytes, args=(client, upstream, 1e9), daemon=True).start()
                forward_bytes(upstream, client, 3e6)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=run_proxy, daemon=True).start()
        url = server.build_url().replace(f":{server.port}/", f":{listener.getsockname()[1]}/")
        result = run_cli("cohort", url, "--table", "many", "--outcome", "a", "--out", "cohort")
    assert result.status == 2
    assert "Could not read 'public.many' from PostgreSQL" in result.err
    assert "closed the connection" in result.err
    assert not list(Path().iterdir())


def test_command_line_stores_no_password(server, omop_directory, run_cli):
    url = f"postgresql://127.0.0.1:{server.port}/postgres?user=admin&password={quote(PASSWORD, safe='')}"
    source = [url, "--schema", "cdm", "--vocabulary-schema", "vocabulary"]
    results = [
        run_cli("cohort", *source, "--outcome", "chd", "--landmark", "first", "--out", "cohort"),
        run_cli("fit", "cohort", "--formula", "age", "--out", "model.outlast", "--report", "report.html"),
        run_cli("predict", "model.outlast", *source, "--times", "12"),
        run_cli("predict", "model.outlast", omop_directory, "--times", "12"),
        run_cli("fit", url),
        run_cli("fit", "cohort", server.build_url()),
    ]
    assert [result.status for result in results] == [0, 0, 0, 0, 2, 2], [result.err for result in results]
    assert results[2].out == results[3].out
    contents = [file.read_bytes() for file in Path().rglob("*") if file.is_file()]
    contents += [f"{result.out}{result.err}".encode() for result in results]
    assert not any(secret.encode() in content for secret in SECRETS for content in contents)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://admin:s3cr3t@{address}/postgres",
        "postgres://admin:s3cr3t@w0rd@{address}/postgres",
        "postgresql+psycopg://admin:s3cr3t/w0rd@{address}/postgres",
        "postgresql://admin:s3cr3t?w0rd@{address}/postgres",
        "postgresql://admin:s3cr3t%zzw0rd@{address}/postgres",
        "postgresql://admin:s3cr3t%00w0rd@{address}/postgres",
        "postgresql://{address}?user=admin&password=s3cr3t@w0rd",
        "postgresql://{address}/postgres?user=admin&password=s3cr3t&w0rd=1",
        "jdbc:postgresql://{address}/postgres?user=admin&password=s3cr3t&sslmode=invalid",
        "postgresql://s3cr3t:s3cr3t@{address}/postgres",
        "postgresql:/admin:s3cr3t@{address}/postgres",
        "mysql://admin:s3cr3t@{address}/postgres",
        "host={address} password=s3cr3t",
    ],
)
def test_errors_omit_the_password(server, template):
    url = template.format(address=f"127.0.0.1:{server.port}")
    for arguments in ([url], [Path(url)], [[url, url]], [".", url]):
        with pytest.raises(InputError) as error:
            ehr.read_records(*arguments)
        assert_no_secret(error.value)


def test_url_with_several_hosts():
    parameters = parse_url("postgresql://me%40site@[::1]:5433,%2Frun/my%20db?connect_timeout=2")
    expected = {"user": "me@site", "host": "::1,/run", "port": "5433,", "dbname": "my db", "connect_timeout": "2"}
    assert expected.items() <= parameters.items()


def test_duckdb_file_with_several_schemas(tmp_path):
    with duckdb.connect(tmp_path / "site.duckdb") as connection:
        for index, schema in enumerate("ab"):
            connection.execute(f"""
                CREATE SCHEMA {schema};
                CREATE TABLE {schema}.person AS SELECT 1 person_id, 1950 year_of_birth, 8507 gender_concept_id;
                CREATE TABLE {schema}.measurement AS
                    SELECT 1 person_id, DATE '1970-01-01' measurement_date, {index + 1} measurement_concept_id""")
        connection.execute("CREATE TABLE b.death AS SELECT 1 person_id, DATE '1980-01-01' death_date")
    with pytest.raises(InputError, match="any of 'a.person', 'b.person'; choose a schema with schema="):
        ehr.read_omop(tmp_path / "site.duckdb")
    records = ehr.read_omop(tmp_path / "site.duckdb", schema="a")
    assert fetch_events(records) == [(1, 0, "MEASUREMENT//1", None, 0)]
    assert records.death_causes is None
    with pytest.raises(InputError, match="schema= applies only to a database"):
        ehr.read_omop(tmp_path, schema="a")
