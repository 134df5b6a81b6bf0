"""The servers and the worker processes of the durable benchmarks."""

import asyncio
import multiprocessing
import secrets
from contextlib import closing, contextmanager

import psycopg

from tests.support.postgres import Postgres
from tests.support.processes import server_cpu_seconds
from tests.support.temporal import Temporal


def _in_loop(function, *arguments):
    asyncio.run(function(*arguments))


class Bench:
    def __init__(self, postgres, temporal, preloaded):
        """Processes are forked from one that has imported the modules in `preloaded`."""
        self._postgres, self._temporal, self._processes = postgres, temporal, []
        self._sql = psycopg.connect(postgres.url, autocommit=True)
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(preloaded)

    def place(self):
        """A database and a task queue that nothing else uses."""
        address = self._temporal and self._temporal.address
        return {"database": self._postgres.new_database(), "temporal": address, "queue": secrets.token_hex(4)}

    def start(self, function, *arguments):
        """Run a coroutine function in a new process. Its last argument is the other end of the pipe."""
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_in_loop, args=(function, *arguments, theirs))
        process.start()
        theirs.close()
        self._processes.append(process)
        return process, ours

    def postgres_cpu(self):
        return server_cpu_seconds(self._postgres.pid)

    def temporal_cpu(self):
        return server_cpu_seconds(self._temporal.process.pid)

    def log_bytes(self):
        return int(self._sql.execute("SELECT pg_current_wal_insert_lsn() - '0/0'").fetchone()[0])

    def close(self):
        self._sql.close()
        for process in self._processes:
            process.kill()
            process.join()


@contextmanager
def with_servers(preloaded, *, fsync=False):
    with closing(Postgres()) as postgres, closing(Temporal()) as temporal:
        postgres.start(fsync=fsync)
        temporal.start()
        with closing(Bench(postgres, temporal, preloaded)) as bench:
            yield bench
