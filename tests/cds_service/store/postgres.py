"""A private PostgreSQL cluster on loopback, from the installed binaries."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

PASSWORD = "only-for-this-test"


class Cluster:
    def __init__(self, binaries, directory):
        self.binaries, self.directory = binaries, directory
        # PostgreSQL refuses to run as root.
        self.owner = "nobody" if os.geteuid() == 0 else None
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        (directory / "password").write_text(PASSWORD)
        if self.owner:
            shutil.chown(directory, self.owner)
            shutil.chown(directory / "password", self.owner)
        self._run("initdb", "-U", "cds", "--pwfile=password", "--auth=password", "-E", "UTF8", "--no-locale", "-N")

    def start(self):
        # A time zone far from UTC exposes naive timestamps.
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off -c timezone=Pacific/Auckland -c shared_buffers=16MB"
        self._run("pg_ctl", "start", "--wait", "--log=log", "-o", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def url(self, name):
        return f"postgresql://cds:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def reset_database(self):
        """Empty the database and return its URL. This is faster than creating a database."""
        import psycopg

        with psycopg.connect(self.url("postgres")) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return self.url("postgres")

    def _run(self, program, *arguments):
        command = [self.binaries / program, "-D", "data", *arguments]
        process = subprocess.run(
            command, cwd=self.directory, user=self.owner, capture_output=True, text=True, timeout=120
        )
        assert process.returncode == 0, process.stderr


@contextmanager
def run_private_cluster():
    on_path = shutil.which("initdb")
    initdb = Path(on_path) if on_path else max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        abort_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        abort_test("PostgreSQL's server is not installed: initdb was not found")
    # Only the owner can enter pytest's temporary directory, and PostgreSQL may run as another user.
    with tempfile.TemporaryDirectory(prefix="t1d-cds-postgres-") as directory:
        cluster = Cluster(initdb.resolve().parent, Path(directory))
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.crash()
