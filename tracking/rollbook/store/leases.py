"""Who is writing a run, and whether that process is still alive.

A process on this machine is looked up. One elsewhere counts as dead when it has not renewed its
lease for a minute, by the database's clock. That can be wrong, so every write checks its lease.
"""

import os
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Engine,
    bindparam,
    delete,
    event,
    func,
    select,
    update,
)

from rollbook.store.encoding import UtcTime
from rollbook.store.tables import leases, runs

EXPIRY = timedelta(seconds=60)
"""The `runs` view has the same limit."""


class Lease(NamedTuple):
    run_id: str
    token: str
    machine: str
    pid: int
    process_started: float
    renewed_at: datetime
    receipt: str | None
    checked_at: datetime

    def is_alive(self) -> bool:
        from rollbook.store import machine

        if self.machine == machine.this_machine():
            found = machine.is_running(self.pid, self.process_started)
            if found is not None:
                return found
        return self.checked_at - self.renewed_at < EXPIRY

    @property
    def holder(self) -> str:
        return f"process {self.pid} on {self.machine.partition(' ')[0]}"


def read_leases(connection: Connection, *conditions: ColumnElement[bool]) -> list[Lease]:
    query = select(leases, func.now(type_=UtcTime)).where(*conditions)
    return [Lease(*row) for row in connection.execute(query)]


def dead_tokens(connection: Connection) -> set[str]:
    """The tokens of running runs' leases whose process has gone. The process may have just finished
    its run, so only a later transaction can tell which runs were abandoned."""
    of_running = leases.c.run_id.in_(select(runs.c.run_id).where(runs.c.status == "running"))
    return {lease.token for lease in read_leases(connection, of_running) if not lease.is_alive()}


def grant(connection: Connection, run_id: str, token: str) -> None:
    """Give this process the run's lease, in place of any other."""
    from rollbook.store import machine

    pid = os.getpid()
    holder = {
        "machine": machine.this_machine(),
        "pid": pid,
        "process_started": machine.start_time(pid),
    }
    connection.execute(delete(leases).where(leases.c.run_id == run_id))
    connection.execute(
        leases.insert().values(run_id=run_id, token=token, renewed_at=func.now(), **holder)
    )


_RENEW = update(leases).where(leases.c.token == bindparam("ours")).values(renewed_at=func.now())


def renew(connection: Connection, token: str, **changes: str) -> bool:
    """Renew the lease, and return whether it is still ours. If so, it is locked until the
    commit."""
    return connection.execute(_RENEW, {"ours": token, **changes}).rowcount > 0


def last_receipt(connection: Connection, token: str) -> str | None:
    """The receipt of the last write under this lease. It waits for a commit that is in progress."""
    query = select(leases.c.receipt).where(leases.c.token == token).with_for_update()
    receipt: str | None = connection.scalar(query)
    return receipt


def release(connection: Connection, token: str) -> None:
    connection.execute(delete(leases).where(leases.c.token == token))


def register_dead_leases(engine: Engine, dead: set[str]) -> None:
    """Tell the `runs` view of this engine which leases are dead, since SQL cannot check a
    process."""
    tokens = ",".join(token for token in dead if token.isalnum())

    @event.listens_for(engine, "begin")
    def tell(connection: Connection) -> None:
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(f"SET LOCAL rollbook.dead_leases = '{tokens}'")
            return
        # A temporary view hides the stored one, and lives only in this transaction's memory.
        stored = connection.exec_driver_sql("SELECT sql FROM sqlite_master WHERE name = 'runs'")
        view = stored.scalar_one().replace("VIEW", "TEMP VIEW", 1)
        connection.exec_driver_sql("PRAGMA query_only = OFF")
        connection.exec_driver_sql(view.replace("'no dead leases'", f"'{tokens}'"))
        connection.exec_driver_sql("PRAGMA query_only = ON")
