"""Workers go on sharing one SQLite file when it is read, removed, cut short or replaced under them."""

import os
import shutil
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from budget_apps import warnings
from budget_processes import Calls, WorkerProcess

from spanledger._budgets.shared import sqlite_backend, sqlite_file

# As on a system that has no locks of that kind, such as macOS.
WITHOUT_MARKS = "from spanledger._budgets.shared import sqlite_locks; sqlite_locks.mark_in_use = lambda *_: None"


@pytest.fixture
def path(tmp_path):
    folder = tmp_path / "state" / "app"
    folder.mkdir(parents=True)
    return folder / "budgets.db"


@pytest.fixture
def start(path):
    with ExitStack() as stack:

        def start_worker(**options):
            process = WorkerProcess(path, **options)
            stack.callback(process.kill)
            return process

        yield start_worker


@pytest.fixture(scope="module")
def _module_worker(tmp_path_factory):
    prelude = "from spanledger._budgets.shared import sqlite_file; sqlite_file.SETTLE_S = 0.001"
    process = WorkerProcess(tmp_path_factory.mktemp("worker") / "unused.db", prelude=prelude)
    yield process
    process.kill()


@pytest.fixture
def other(_module_worker, path):
    """A worker in another process, which tests share as it is slow to start."""
    _module_worker.run(f"calls.start_afresh({str(path)!r}, 10)")
    return _module_worker


@pytest.fixture(autouse=True)
def _short_settling(monkeypatch):
    monkeypatch.setattr(sqlite_file, "SETTLE_S", 0.001)


def beside(path, ending):
    return Path(f"{path}{ending}")


def sql(path, statement):
    """Run a statement as another program would."""
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def is_sound(path):
    return sql(path, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.slow
@pytest.mark.parametrize("prelude", ["", WITHOUT_MARKS], ids=["with marks", "without"])
def test_a_worker_that_reads_its_folder_goes_on_sharing_the_budget(path, start, prelude):
    app, *jobs = (start(prelude=prelude) for _ in range(3))
    assert app.run("calls.make(1)") == 1
    app.run("calls.read_folder()")
    assert jobs[0].run("calls.make(1)") == 1
    jobs[0].end()
    assert app.run("calls.make(1)") == 1
    assert jobs[1].run("calls.make(15)") == 7
    assert app.run("calls.make(15)") == 0
    assert is_sound(path)


def test_another_program_leaves_the_wal_to_a_worker_that_has_read_its_folder(path, other):
    other.run("calls.make(1), calls.read_folder()")
    assert sql(path, "SELECT count(*) FROM counters") == [(1,)]
    assert beside(path, "-wal").exists()


@pytest.mark.slow
def test_no_call_is_lost_while_other_threads_read_the_files(path, start):
    workers = [start(limit=500) for _ in range(3)]
    for each in workers:
        each.run("calls.make(1)")
    for each in workers:
        each.send("calls.make_while_reading(200)")
    assert sum(each.result() for each in workers) == 497
    assert [each.run("calls.used(), faults") for each in workers] == [[500, {}]] * 3
    assert is_sound(path)


def remove(*endings):
    return lambda path: [beside(path, ending).unlink() for ending in endings]


def truncate(ending, size):
    return lambda path: os.truncate(beside(path, ending), size)


LOSSES = {
    "the file is removed": remove(""),
    "all its files are removed": remove("", "-wal", "-shm", "-lock"),
    "its folders are removed": lambda path: shutil.rmtree(path.parents[1]),
    "the wal is removed": remove("-wal"),
    "the shm is removed": remove("-shm"),
    "both are removed": remove("-wal", "-shm"),
    "the lock file is removed": remove("-lock"),
    "the file is emptied": truncate("", 0),
    "the file is emptied and the others removed": lambda path: [truncate("", 0)(path), remove("-wal", "-shm")(path)],
    "the file is cut short": truncate("", 3000),
    "the wal is emptied": truncate("-wal", 0),
    "the shm is emptied": truncate("-shm", 0),
    "the file is written over": lambda path: path.write_bytes(b"rubbish" * 999),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_living_workers_restore_their_shares_in_one_file(path, other, loss):
    here = Calls(path, 10)
    assert (here.make(3), other.run("calls.make(2)")) == (3, 2)
    LOSSES[loss](path)
    assert (here.make(1), other.run("calls.make(1)")) == (1, 1)
    assert (here.make(2), other.run("calls.make(9)"), here.make(9)) == (2, 1, 0)
    assert other.run("calls.used(), faults") == [10, {}]
    assert is_sound(path)


@pytest.mark.parametrize("loss", ["the file is removed", "the wal is removed", "the wal is emptied"])
def test_a_worker_that_starts_among_the_leftovers_is_joined_by_the_others(path, other, loss):
    assert other.run("calls.make(3)") == 3
    LOSSES[loss](path)
    here = Calls(path, 10)
    assert (here.make(2), other.run("calls.make(1)"), here.make(9), other.run("calls.make(1)")) == (2, 1, 4, 0)
    assert is_sound(path)


def test_the_spend_of_an_idle_worker_is_saved_from_a_wal_that_was_removed(path, other):
    here = Calls(path, 10)
    assert (here.make(1), other.run("calls.make(4)")) == (1, 4)
    remove("-wal", "-shm")(path)
    assert here.make(9) == 5


def back_up_by_copying(path, backup):
    sql(path, "PRAGMA wal_checkpoint")
    shutil.copy(path, backup)


def back_up_by_sqlite(path, backup):
    with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(backup)) as target:
        source.backup(target)


def back_up_by_vacuum(path, backup):
    sql(path, f"VACUUM INTO '{backup}'")


@pytest.mark.parametrize("restore", [os.replace, shutil.copyfile])
@pytest.mark.parametrize("back_up", [back_up_by_copying, back_up_by_sqlite, back_up_by_vacuum])
def test_a_restored_backup_gets_what_living_workers_have_spent_since(path, tmp_path, other, back_up, restore):
    here = Calls(path, 10)
    assert (here.make(1), Calls(path, 10).make(2)) == (1, 2)  # The second worker is not heard of again.
    back_up(path, tmp_path / "backup")
    assert (here.make(1), other.run("calls.make(1)")) == (1, 1)
    for number in range(100):  # The file grows, so that its -wal no longer fits the backup.
        here.store.claim(f"response {number}", "usage", "x" * 200, 60)
    sql(path, "PRAGMA wal_checkpoint")
    assert here.make(1) == 1

    restore(tmp_path / "backup", path)
    assert (here.make(1), other.run("calls.make(1)")) == (1, 1)
    assert (here.used(), other.run("calls.make(9)"), here.make(1)) == (8, 2, 0)
    assert is_sound(path)


@pytest.mark.slow
def test_a_backup_is_not_mixed_with_the_wal_of_a_killed_worker(path, tmp_path, start):
    first, killed = start(), start()
    first.run("calls.make(2)")
    first.end()
    shutil.copy(path, tmp_path / "backup")
    killed.run("calls.make(3)")
    sql(path, "PRAGMA wal_checkpoint")
    killed.run("calls.make(1)")
    killed.kill()
    shutil.copyfile(tmp_path / "backup", path)
    assert Calls(path, 10).used() == 2


def test_a_copy_of_a_running_workers_folder_is_whole(path, tmp_path, other):
    other.run("calls.make(4)")
    shutil.copytree(path.parent, tmp_path / "copy")
    assert Calls(tmp_path / "copy" / path.name, 10).used() == 4


@pytest.mark.slow
def test_the_file_alone_holds_what_an_ended_worker_spent(path, tmp_path, start):
    living, ended = start(), start()
    living.run("calls.used()")
    ended.run("calls.make(4)")
    ended.end()
    assert Calls(shutil.copy(path, tmp_path / "copy.db"), 10).used() == 4
    living.end()
    assert sorted(os.listdir(path.parent)) == ["budgets.db", "budgets.db-lock"]


@pytest.mark.parametrize("statement", ["VACUUM", "ANALYZE", "PRAGMA wal_checkpoint(TRUNCATE)"])
def test_an_operators_upkeep_is_no_accident(path, other, caplog, statement):
    here = Calls(path, 10)
    assert (here.make(1), other.run("calls.make(4)")) == (1, 4)
    sql(path, statement)
    assert (here.make(9), warnings(caplog)) == (5, [])


def test_a_damaged_file_is_kept_aside_and_named(path, caplog):
    here = Calls(path, 10)
    here.make(2)
    sqlite_file.file_at(path).close()
    damaged = path.read_bytes()[:100] + b"\xff" * 9000
    path.write_bytes(damaged)
    assert here.make(10) == 8
    assert beside(path, "-damaged").read_bytes() == damaged
    (warning,) = warnings(caplog)
    assert str(path) in warning


def test_a_folder_that_was_never_there_is_not_made(tmp_path, swallowed_faults):
    Calls(tmp_path / "missing" / "budgets.db", 10).make(1)
    assert swallowed_faults.pop("reach the budget store") == 1
    assert not (tmp_path / "missing").exists()


def test_the_files_that_we_make_are_open_to_whoever_may_use_the_database(path):
    path.touch()
    path.chmod(0o666)
    here = Calls(path, 10)
    here.make(1)
    os.truncate(path, 0)
    here.make(1)
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o666}


def test_what_was_removed_is_made_again_with_its_modes(path):
    modes = {path.parents[1]: 0o711, path.parent: 0o770, path: 0o660}
    path.touch()
    for each, mode in modes.items():
        each.chmod(mode)
    here = Calls(path, 10)
    here.make(1)
    shutil.rmtree(path.parents[1])
    here.make(1)
    assert {each: each.stat().st_mode & 0o777 for each in modes} == modes


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_call_does_not_move_into_a_folder_that_another_user_has_put_in_place(path):
    backend = sqlite_backend.driver(path).connect()
    backend.probe()
    shutil.rmtree(path.parent)
    path.parent.mkdir()
    os.chown(path.parent, 65534, 65534)
    with pytest.raises(PermissionError, match="another user's"):
        backend.probe()
    assert os.listdir(path.parent) == []
