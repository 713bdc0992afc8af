"""A temporary PostgreSQL server on the loopback interface."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
from adbc_driver_postgresql import dbapi
from support import skip_unavailable

PASSWORD = "s3cr3t/p@ss 'w0rd\\%"


class Server:
    def __init__(self, port):
        self.port = port

    def build_url(self, database="postgres", user="admin", password=PASSWORD):
        return f"postgresql://{user}:{quote(password, safe='')}@127.0.0.1:{self.port}/{database}"

    def connect(self, database="postgres"):
        return dbapi.connect(self.build_url(database), autocommit=True)

    def execute(self, script, database="postgres"):
        with self.connect(database) as connection, connection.cursor() as cursor:
            for statement in filter(str.strip, script.split(";\n")):
                cursor.execute(statement)

    def load_tables(self, tables, schema, database="postgres"):
        """Create `schema` with a table for each data frame in the dictionary `tables`."""
        self.execute(f'CREATE SCHEMA "{schema.replace('"', '""')}"', database)
        with self.connect(database) as connection, connection.cursor() as cursor:
            for name, frame in tables.items():
                cursor.adbc_ingest(name, pa.Table.from_pandas(frame, preserve_index=False), db_schema_name=schema)


@contextmanager
def start_server():
    """Skip the test if PostgreSQL is not installed. The server refuses to run as root, so root runs it as nobody."""
    debian_directories = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    initdb = shutil.which("initdb") or shutil.which("initdb", path=os.pathsep.join(debian_directories))
    if initdb is None:
        skip_unavailable("PostgreSQL is not installed")
    user = "nobody" if os.geteuid() == 0 else None
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="outlast-postgresql-") as directory:

        def run_program(name, *arguments):
            program = Path(initdb).resolve().with_name(name)
            subprocess.run([program, "-D", "data", *arguments], check=True, cwd=directory, user=user)

        Path(directory, "password").write_text(PASSWORD)
        if user:
            for path in (directory, Path(directory, "password")):
                shutil.chown(path, user)
        run_program(
            "initdb", "-N", "-U", "admin", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale"
        )
        settings = f"-p {port} -h 127.0.0.1 -k '' -c fsync=off -c timezone=Asia/Tokyo"
        run_program("pg_ctl", "-l", "log", "-o", settings, "start")
        try:
            yield Server(port)
        finally:
            run_program("pg_ctl", "-m", "immediate", "stop")
