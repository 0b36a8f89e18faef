"""A seeded property test of `capsule undo`.

Usage: unshare --map-root-user --mount interleave.py PROGRAM FIRST_SEED SEED_COUNT

Each seed interleaves calls from two `serve` processes, background writes, the user's edits, SQLite connections in both
journal modes, kills, full disks and damaged records. After every undo, the workspace must be exactly restored or
untouched, and a refusal must have a cause that the seed introduced. The oracle is the list of snapshots around each
call; it learns from Capsule only which records an undo has reversed. Prints a count for each kind of event, as JSON.
"""

import collections
import contextlib
import dataclasses
import datetime
import hashlib
import json
import os
import random
import re
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM, SERVER = os.path.abspath(sys.argv[1]), Path(__file__).resolve().parents[1] / "servers/python.py"
DISK_BYTES, STEPS_PER_SEED = 24 << 20, 24
DATABASES = {"wal.db": "wal", "rollback.db": "delete"}
# The user edits only these files. Directory moves and hard links happen only in `tree`, so paths identify the user's edits.
SHARED_FILES = ["a", "b", "c", "large", "sparse", "d/a", "d/large"]
TREE_PATHS = [f"tree/{parent}{name}" for parent in ("", "", "x/", "y/", "x/y/") for name in "abxy"]
SIZES = [0, 7, 3000, 70_000, 300_000, 900_000]
# The causes of a refusal, by a part of its message.
REFUSAL_CAUSES = {
    "lose later changes": {"user_edit", "full_disk", "damage"},
    "open for writing or locked": {"user_connection"},
    "the journal's copy": {"damage", "full_disk"},
    "unreadable": {"damage", "injected_error"},
    "no longer has every call": {"full_disk"},
    "No space left": {"full_disk", "injected_error"},
    "its disk has": {"full_disk"},
    "cannot write the audit log": {"full_disk"},
    "nothing to undo": None,
}
GUEST_LIBRARY = """
import mmap, shutil, sqlite3, threading, time
connections = {}
def fill(seed, size): return (b'tool %d ' % seed * size)[:size]
def put(path, mode, seed, size, offset=0):
    with open(path, mode) as file:
        file.seek(offset)
        file.write(fill(seed, size))
def save_atomically(path, seed, size):
    put(path + '.new', 'wb', seed, size)
    os.rename(path + '.new', path)
def write_mapped(path, seed):
    with open(path, 'r+b') as file, mmap.mmap(file.fileno(), 0) as mapping: mapping[:5] = fill(seed, 5)
def run_steps(steps):
    for step in steps:
        try: eval(step)
        except (OSError, ValueError, IndexError): pass
def write_later(path, seed, size, is_opened_now):
    file = open(path, 'wb') if is_opened_now else None
    def finish():
        try:
            with file or open(path, 'wb') as opened: opened.write(fill(seed, size))
        finally: open(os.path.expanduser('~/done'), 'w').close()
    threading.Timer(0.03, finish).start()
def log_forever():
    for index in range(100_000):
        time.sleep(0.02)
        try: put('server.log', 'ab', index, 12)
        except OSError: pass
def execute(path, statement, closes):
    connection = connections.setdefault(path, sqlite3.connect(path, isolation_level=None, timeout=0))
    try: connection.execute(statement)
    finally:
        if closes: connections.pop(path).close()
"""
USER_CONNECTION = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=0)
try: connection.execute("insert into t(v) values ('user')")
except sqlite3.Error: pass
print(flush=True)
sys.stdin.read()
connection.close()
"""
counts = collections.Counter()


@dataclasses.dataclass
class Call:
    start: str
    before: dict
    after: dict
    record_ids: set


class Server:
    def __init__(self, scenario):
        self.process = subprocess.Popen([PROGRAM, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **scenario.options)
        self.send("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "test", "version": "0"})
        self.receive()

    def send(self, method, **params):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\n")
        self.process.stdin.flush()

    def receive(self):
        return next(message for message in map(json.loads, self.process.stdout) if "id" in message)

    def start_call(self, code):
        self.send("tools/call", name="python", arguments={"code": f"if 'fill' not in globals(): exec({GUEST_LIBRARY!r})\n{code}"})

    def call(self, code):
        self.start_call(code)
        return not self.receive().get("result", {"isError": True}).get("isError")

    def stop(self, kills):
        self.process.kill() if kills else self.process.stdin.close()
        self.process.wait()


class Scenario:
    def __init__(self, seed, root):
        self.random, self.root = random.Random(seed), root
        self.workspace, self.state = root / "disk/workspace", root / ("state" if seed % 3 == 0 else "disk/state")
        self.disks = [root / "disk", self.state] if seed % 3 == 0 else [root / "disk"]
        for disk in self.disks:
            disk.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES},mode=700", "tmpfs", disk], check=True)
        self.options = {"cwd": self.workspace, "env": {"PATH": os.environ["PATH"], "HOME": str(root), "CAPSULE_HOME": str(self.state)}}
        self.calls, self.servers, self.connection, self.causes, self.trace = [], [None, None], None, set(), []
        # A seed enables only some disturbances, so that others have undos which must succeed.
        disturbances = [self.edit_as_user, self.toggle_user_connection, self.damage_journal, self.run_on_full_disk]
        self.disturbances = [action for action in disturbances if self.random.random() < 0.45]
        self.populate()
        (root / "server").mkdir()
        shutil.copy(SERVER, root / "server")
        flags = ["--yes", "--name", "python", "--fs-read", "cwd://", "--fs-write", "cwd://"]
        result = self.run("add", "/usr/bin/python3", *flags, "--", root / "server/python.py")
        assert result.returncode == 0, result.stderr
        self.known_ids = set()

    def populate(self):
        for name in SHARED_FILES + ["tree/a", "tree/x/a", "tree/x/b", "tree/x/y/a"]:
            path = self.workspace / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.random.randbytes(600_000 if "large" in name else self.random.choice(SIZES[:5])))
        os.truncate(self.workspace / "sparse", 3 << 20)
        os.link(self.workspace / "tree/a", self.workspace / "tree/x/y/b")
        os.symlink("x/a", self.workspace / "tree/b")
        # tmpfs has user attributes from Linux 6.6.
        with contextlib.suppress(OSError):
            for name in ("a", "large", "tree/x"):
                os.setxattr(self.workspace / name, "user.tag", name.encode())
        for name, journal_mode in DATABASES.items():
            with contextlib.closing(sqlite3.connect(self.workspace / name, isolation_level=None)) as connection:
                connection.executescript(f"pragma journal_mode={journal_mode}; create table t(id integer primary key, v); create index i on t(v);")
                connection.execute("with n(i) as (select 1 union all select i + 1 from n limit ?) insert into t(v) select printf('%0300d', i) from n", [self.random.choice([20, 900])])

    def run(self, *arguments, wrapper=()):
        return subprocess.run([*wrapper, PROGRAM, *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120, **self.options)

    def read_database(self, name):
        """The rows of a copy, since a connection to the original would change its files."""
        with tempfile.TemporaryDirectory(dir=self.root) as directory:
            for suffix in ("", "-wal", "-journal"):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(self.workspace / (name + suffix), Path(directory, name + suffix))
            with contextlib.closing(sqlite3.connect(Path(directory, name))) as connection:
                assert connection.execute("pragma integrity_check").fetchall() == [("ok",)], f"{name} is corrupt"
                rows = connection.execute("select * from t not indexed").fetchall()
                return len(rows), hashlib.sha256(repr(rows).encode()).hexdigest()[:12]

    def take_snapshot(self):
        snapshot = {name: self.read_database(name) for name in DATABASES}
        for parent, directories, files in os.walk(self.workspace):
            for path in (Path(parent, name) for name in directories + files):
                name, status = str(path.relative_to(self.workspace)), path.lstat()
                if name.startswith((*DATABASES, "server.log")):
                    continue
                xattrs = [(key, os.getxattr(path, key)) for key in os.listxattr(path, follow_symlinks=False) if key.startswith("user.")]
                if stat.S_ISDIR(status.st_mode):
                    snapshot[name] = (oct(status.st_mode), xattrs)
                else:
                    content = os.readlink(path).encode() if path.is_symlink() else path.read_bytes()
                    snapshot[name] = (oct(status.st_mode), xattrs, len(content), hashlib.sha256(content).hexdigest()[:12], status.st_nlink, status.st_mtime_ns)
        return snapshot

    def list_new_records(self):
        records = [json.loads(line) for line in self.run("changes", "--format", "json").stdout.splitlines()]
        records = [record for record in records if record["id"] not in self.known_ids]
        self.known_ids |= {record["id"] for record in records}
        return records

    @contextlib.contextmanager
    def track_call(self):
        start, before = datetime.datetime.now(datetime.UTC).isoformat(), self.take_snapshot()
        index = self.random.randrange(2)
        self.servers[index] = self.servers[index] or Server(self)
        # The first call after an undo has stopped the server reports the loss of its state.
        self.servers[index].call("")
        yield index
        after = self.take_snapshot()
        is_substantial = lambda record: any(not file["path"].endswith("server.log") for file in record["files"])
        self.calls.append(Call(start, before, after, {record["id"] for record in self.list_new_records() if is_substantial(record)}))

    def generate_step(self):
        choose, seed, size = self.random.choice, self.random.randrange(1000), self.random.choice(SIZES)
        is_in_tree = self.random.random() < 0.5
        path, other = (choose(TREE_PATHS if is_in_tree else SHARED_FILES) for _ in range(2))
        steps = [
            f"put({path!r}, 'wb', {seed}, {size})",
            f"put({path!r}, 'ab', {seed}, {size})",
            f"put({path!r}, 'r+b', {seed}, {size}, {choose(SIZES)})",
            f"save_atomically({path!r}, {seed}, {size})",
            f"write_mapped({path!r}, {seed})",
            f"os.truncate({path!r}, {size})",
            f"os.utime({path!r}, (1000, {seed}))",
            f"os.chmod({path!r}, {choose([0o700, 0o755])})",
            f"os.unlink({path!r})",
            f"os.rename({path!r}, {other!r})",
        ]
        if is_in_tree:
            steps += [f"os.makedirs({path!r})", f"shutil.rmtree({path!r})", f"os.link({path!r}, {other!r})", f"os.symlink('a', {path!r})", steps[-1]]
        return choose(steps)

    def generate_database_call(self):
        statements = ["insert into t(v) values ('tool')", "insert into t(v) select v || 1 from t limit 300", "delete from t where id % 3 = 0", "update t set v = v || 'x'", "select count(*) from t", "pragma wal_checkpoint"]
        return f"execute({self.random.choice(list(DATABASES))!r}, {self.random.choice(statements)!r}, {self.random.random() < 0.3})"

    def make_call(self):
        is_database = self.random.random() < 0.35
        code = self.generate_database_call() if is_database else f"run_steps({[self.generate_step() for _ in range(self.random.randint(1, 8))]!r})"
        kills = self.random.random() < 0.15
        self.trace.append(("killed " if kills else "") + code)
        with self.track_call() as index:
            if kills:
                self.servers[index].start_call(code)
                time.sleep(self.random.random() * 0.008)
                self.servers[index].stop(kills=True)
                self.servers[index] = None
            else:
                self.servers[index].call(code)
        counts["killed_calls" if kills else "database_calls" if is_database else "file_calls"] += 1

    def write_in_background(self):
        code = f"write_later({self.random.choice(SHARED_FILES)!r}, 1, {self.random.choice(SIZES)}, {self.random.random() < 0.5})"
        self.trace.append(code)
        with self.track_call() as index:
            if self.servers[index].call(code):
                deadline = time.monotonic() + 60
                while not (markers := list(self.state.glob("installations/*/*/data/*/done"))):
                    assert time.monotonic() < deadline, "timed out after 60 s waiting for the background write"
                    time.sleep(0.005)
                markers[0].unlink()
                counts["background_writes"] += 1

    def start_logging(self):
        with self.track_call() as index:
            # One logger per workspace: two capsules that share a log are each other's later work.
            if index == 0 and not (self.workspace / "server.log").exists():
                counts["loggers"] += self.servers[index].call("put('server.log', 'ab', 0, 1); threading.Thread(target=log_forever, daemon=True).start()")

    def stop_server(self):
        index = self.random.randrange(2)
        if self.servers[index]:
            self.servers[index].stop(kills=False)
            self.servers[index] = None
            self.list_new_records()

    def edit_as_user(self):
        path, kind = self.workspace / self.random.choice(SHARED_FILES), self.random.choice(["preserve_mtime", "append", "replace", "delete"])
        self.trace.append(f"{kind} {path.name}")
        with contextlib.suppress(FileNotFoundError):
            if kind == "preserve_mtime":
                status = path.stat()
                with open(path, "r+b") as file:
                    file.write(self.random.randbytes(min(status.st_size, 4)))
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            elif kind == "delete":
                path.unlink()
            else:
                with open(path, "ab" if kind == "append" else "wb") as file:
                    file.write(self.random.randbytes(9))
        self.causes.add("user_edit")
        counts["user_edits"] += 1

    def toggle_user_connection(self):
        if self.connection:
            self.connection.kill() if self.random.random() < 0.4 else self.connection.stdin.close()
            self.connection.wait()
            self.connection = None
            self.causes.remove("user_connection")
        else:
            command = [sys.executable, "-c", USER_CONNECTION, self.workspace / self.random.choice(list(DATABASES))]
            self.connection = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self.connection.stdout.readline()
            self.causes |= {"user_connection", "user_edit"}
            counts["user_connections"] += 1

    def damage_journal(self):
        paths = [path for path in sorted(self.state.glob("undo/0*")) + sorted(self.state.glob("undo/0*/*")) if path.is_file() and path.stat().st_size]
        if not paths:
            return
        path, kind = self.random.choice(paths[-4:]), self.random.choice(["zero", "flip", "truncate"])
        status, offset = path.stat(), self.random.randrange(path.stat().st_size)
        self.trace.append(f"{kind} {path.relative_to(self.state)} at {offset}")
        with open(path, "r+b") as file:
            file.seek(offset)
            replacement = bytes([file.read(1)[0] ^ 0x10]) if kind == "flip" else bytes(min(4096, status.st_size - offset))
            file.seek(offset)
            file.truncate() if kind == "truncate" else file.write(replacement)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        self.causes.add("damage")
        counts["damaged_files"] += 1

    def run_on_full_disk(self):
        disk = self.random.choice(self.disks)
        with open(disk / "filler", "wb") as file, contextlib.suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, max(1, shutil.disk_usage(disk).free - self.random.choice([0, 20_000, 100_000, 400_000, 1_000_000])))
        self.causes.add("full_disk")
        counts["full_disks"] += 1
        self.random.choice([self.make_call, self.undo, self.undo])()
        (disk / "filler").unlink(missing_ok=True)

    def run_undo(self, arguments):
        """Runs an undo, sometimes with a fault at one of its system calls. One that stops halfway is run again."""
        wrapper, fault = [], self.random.choice([None, None, "signal=KILL", "error=ENOSPC"])
        if fault:
            calls, limit = self.random.choice([("pwrite64", 30), ("renameat,renameat2", 5), ("linkat,unlinkat,mkdirat", 5), ("copy_file_range,ftruncate,fchmodat,utimensat", 5)])
            wrapper = ["strace", "-f", "-o", "/dev/null", "-e", f"trace={calls}", "-e", f"inject={calls}:{fault}:when={self.random.randint(1, limit)}"]
        result = self.run("undo", "--yes", *arguments, wrapper=wrapper)
        self.trace.append(f"{wrapper[-1:]} undo {arguments}: {result.stderr}")
        if "[interrupted]" in self.run("changes").stdout:
            counts["interrupted_undos"] += 1
            assert result.returncode, "an undo that succeeded is listed as interrupted"
            for disk in self.disks:
                (disk / "filler").unlink(missing_ok=True)
            result = self.run("undo", "--yes")
            self.trace.append(result.stderr)
            assert result.returncode == 0, "an interrupted undo could not be finished"
        return result, fault

    def undo(self):
        arguments = ["--since", self.random.choice(self.calls).start] if self.calls and self.random.random() < 0.5 else []
        before = self.take_snapshot()
        result, fault = self.run_undo(arguments)
        actual = self.take_snapshot()
        record = next((record for record in self.list_new_records() if record["undoes"]), None)
        if not record:
            assert result.returncode, "an undo succeeded without a record"
            assert_same_tree(actual, before, "a refused undo changed the workspace")
            causes = self.causes | {"injected_error"} if fault == "error=ENOSPC" else self.causes
            is_explained = any(text in result.stderr and (expected is None or expected & causes) for text, expected in REFUSAL_CAUSES.items())
            assert is_explained or (fault and result.returncode < 0), "the undo was refused without a cause"
            counts["refused_undos"] += 1
            return
        undone_calls = [call for call in self.calls if call.record_ids & set(record["undoes"])]
        if arguments:
            skipped = [call for call in self.calls if call.start >= arguments[1] and call.before != call.after and call not in undone_calls]
            assert not skipped, f"--since skipped the records {[call.record_ids for call in skipped]}"
        expected = dict(before)
        excluded = re.findall(r"^  left out (.*)", result.stderr, re.MULTILINE)
        assert not excluded or self.causes & {"damage", "full_disk"}, "files were left out without a cause"
        is_compared = lambda path: not any(path.split("/")[0] == name.split("/")[0] for name in excluded)
        for call in reversed(undone_calls):
            for path in filter(is_compared, call.before.keys() | call.after.keys()):
                if call.before.get(path) != call.after.get(path):
                    # A later edit may have restored the content, which leaves only another mtime.
                    assert (expected.get(path) or ())[:4] == (call.after.get(path) or ())[:4], f"the undo overwrote later work in {path}"
                    expected[path] = call.before.get(path)
        restrict = lambda snapshot: {path: entry for path, entry in snapshot.items() if entry and is_compared(path)}
        assert_same_tree(restrict(actual), restrict(expected), "the undo was not exact")
        counts["exact_undos"] += 1
        if self.random.random() < 0.3 and "To take that back" in result.stderr and "full_disk" not in self.causes:
            redo = self.run("undo", "--yes", record["id"])
            self.trace.append(f"redo: {redo.stderr}")
            assert redo.returncode == 0, "the undo could not be taken back"
            assert_same_tree(self.take_snapshot(), before, "taking the undo back was not exact")
            self.list_new_records()
            counts["redos"] += 1
        elif excluded:
            # The snapshots of earlier calls no longer describe the excluded files.
            raise EndOfScenario
        else:
            self.calls = [call for call in self.calls if call not in undone_calls]

    def run_steps(self):
        actions = [self.make_call] * 7 + [self.undo] * 4 + [self.write_in_background, self.write_in_background, self.start_logging, self.stop_server] + self.disturbances * 2
        with contextlib.suppress(EndOfScenario):
            for _ in range(STEPS_PER_SEED):
                action = self.random.choice(actions)
                self.trace.append(f"-- {action.__name__}")
                action()

    def close(self):
        for process in [server and server.process for server in self.servers] + [self.connection]:
            if process:
                process.kill()
                process.wait()
        subprocess.run(["umount", "--lazy", *self.disks], check=True)


class EndOfScenario(Exception):
    pass


def assert_same_tree(actual, expected, message):
    differences = [f"{path}: {actual.get(path)}, expected {expected.get(path)}" for path in sorted(actual.keys() | expected.keys()) if actual.get(path) != expected.get(path)]
    assert not differences, "\n".join([message, *differences])


for seed in range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[3])):
    with tempfile.TemporaryDirectory() as directory:
        scenario = Scenario(seed, Path(directory).resolve())
        try:
            scenario.run_steps()
        except BaseException:
            print(*scenario.trace, scenario.run("changes").stdout, f"seed {seed} failed", sep="\n", file=sys.stderr)
            raise
        finally:
            scenario.close()
print(json.dumps(counts))
