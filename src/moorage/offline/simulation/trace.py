"""Lists of nodes and of jobs: Alibaba's GPU trace, and plain CSV files like it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from unicodedata import normalize

from moorage.objects.documents import read_file
from moorage.objects.errors import InputError
from moorage.objects.quantity import MAX_CAPACITY, parse_amount
from moorage.offline.simulation.sheet import Row, Sheet, spelling
from moorage.offline.simulation.times import Times
from moorage.plugins.gpu_packing.cards import MAX_CARDS
from moorage.plugins.gpu_packing.mix import CARD, Demand, Mix, Shape

MAX_NODES = 100_000
MAX_PODS = 1_000_000

Warn = Callable[[str], None]

_AMOUNTS = {
    "cpu_milli": "",
    "memory_mib": "memory_mb",
    "cpu": "cpus cores vcpu vcpus",
    "memory": "mem",
    "memory_gib": "memory_gb",
}
_NODE_COLUMNS = {
    "name": "sn node node_name host hostname",
    **_AMOUNTS,
    "gpu": "gpus num_gpu",
    "model": "gpu_model gpu_type",
}
_JOB_COLUMNS = {
    "name": "job job_name job_id pod pod_name id",
    **_AMOUNTS,
    "num_gpu": "",
    "gpu_milli": "",
    "gpu": "gpus",
    "gpu_spec": "model models gpu_model gpu_type",
    "arrival": "arrival_time submit submit_time",
    "duration": "runtime run_time",
    "limit": "time_limit",
    "queue": "",
    "user": "user_name",
    "priority": "",
    "pods": "replicas gang_size",
    "gang": "pod_group",
    "creation_time": "",
    "deletion_time": "",
    "scheduled_time": "",
    "qos": "",
    "pod_phase": "",
}
_TEXTS = ("name", "model", "gpu_spec", "queue", "user", "gang", "qos", "pod_phase")
_COSTLY_TO_MISS = ("gpu", "arrival", "duration", "queue", "priority", "pods")
_MEMORY_UNITS = {"memory_mib": 2**20, "memory_gib": 2**30}


@dataclass(frozen=True)
class Machine:
    name: str
    cpu_milli: int
    memory: int
    cards: int
    model: str
    labels: Mapping[str, str]


@dataclass(frozen=True)
class TracePod:
    """One pod of a job. The pods of one row share a name."""

    name: str
    shape: Shape
    labels: Mapping[str, str]


@dataclass(eq=False)
class TraceJob:
    """Pods that start together or not at all. Times are in seconds."""

    name: str
    arrival: float
    duration: float
    queue: str
    priority: int
    user: str = ""
    limit: float = math.inf
    members: list[TracePod] = field(default_factory=list)

    @property
    def run_time(self) -> float:
        """A job is stopped at its limit."""
        return min(self.duration, self.limit)

    @property
    def gpu_milli(self) -> int:
        return sum(each.shape.demand.gpu_milli for each in self.members)


@dataclass(frozen=True)
class JobList:
    jobs: list[TraceJob]
    timed: bool

    @property
    def mix(self) -> Mix:
        """Sorted, so that it tells a policy nothing of the order of arrivals."""
        counts = Counter(member.shape for job in self.jobs for member in job.members)
        return dict(sorted(counts.items()))


def read_nodes(path: Path, warn: Warn) -> list[Machine]:
    sheet = _open(path, _NODE_COLUMNS, MAX_NODES, "nodes", warn)
    if "cpu_milli" in sheet.columns:
        sheet.require("gpu")
    machines: dict[str, Machine] = {}
    for row in _without_totals(sheet, warn):
        name = _name(row)
        if name in machines:
            raise row.error("name", f"an earlier node is called {name!r} too")
        if len(machines) == MAX_NODES:
            raise InputError(f"{path}: line {row.line}: the limit is {MAX_NODES:,} nodes")
        cards = _scaled(row, "gpu", 1, MAX_CARDS)
        amounts = _cpu_and_memory(sheet, row)
        machines[name] = Machine(name, *amounts, cards, _model(row, "model"), _labels(sheet, row))
    if not machines:
        raise InputError(f"{path}: line {sheet.line}: there are no nodes under the header")
    return list(machines.values())


def read_jobs(path: Path, warn: Warn, timed: bool | None = None) -> JobList:
    """Unless `timed` says otherwise, times count if the file has `arrival` or `duration`."""
    sheet = _open(path, _JOB_COLUMNS, MAX_PODS, "pods", warn)
    if sheet.columns.keys() & {"cpu_milli", "gpu_milli", "num_gpu"} and "gpu" not in sheet.columns:
        sheet.require("num_gpu")
        sheet.require("gpu_milli")
    if timed is None:
        timed = bool(sheet.columns.keys() & {"arrival", "duration"})
    if timed:
        sheet.require("duration", "deletion_time")
    jobs: dict[str | int, TraceJob] = {}
    queues: dict[str, str] = {}
    pods, clock = 0, Times(sheet)
    for row in _without_totals(sheet, warn):
        name, gang = _name(row), _optional_name(row, "gang")
        times = clock.read(row) if timed else (0.0, 0.0)
        own = TraceJob(gang or name, *times, _queue(row, queues), _priority(row))
        own.user, own.limit = _optional_name(row, "user"), clock.limit(row) if timed else math.inf
        job = jobs.setdefault(gang or row.line, own)
        for column in ("queue", "priority", "user", "limit"):
            if getattr(job, column) != getattr(own, column):
                raise row.error(column, f"differs from that of the rest of gang {gang}")
        job.arrival, job.duration = max(job.arrival, own.arrival), max(job.duration, own.duration)
        count = _scaled(row, "pods", 1, MAX_PODS) if row.text("pods") else 1
        if not count:
            raise row.error("pods", "a job has at least one pod")
        if (pods := pods + count) > MAX_PODS:
            raise InputError(f"{path}: line {row.line}: the limit is {MAX_PODS:,} pods")
        job.members += [TracePod(name, _shape(sheet, row), _labels(sheet, row))] * count
    if not jobs:
        raise InputError(f"{path}: line {sheet.line}: there are no pods under the header")
    clock.check()
    return JobList(list(jobs.values()), timed)


def _open(path: Path, columns: Mapping[str, str], most: int, what: str, warn: Warn) -> Sheet:
    names = {name: name for name in columns}
    names |= {spelling(each): name for name in columns for each in (name, *columns[name].split())}
    sheet = Sheet(read_file(path), str(path), names, _TEXTS)
    if sheet.has_more_rows_than(most):
        raise InputError(f"{path}: the limit is {most:,} {what}")
    sheet.require("name")
    sheet.require("cpu_milli", "cpu")
    sheet.require("memory_mib", "memory_gib", "memory")
    for rivals in (("cpu_milli", "cpu"), (*_MEMORY_UNITS, "memory"), ("num_gpu", "gpu")):
        if len(both := [each for each in rivals if each in sheet.columns]) > 1:
            raise InputError(
                f"{path}: line {sheet.line}: has columns {' and '.join(both)}; keep one"
            )
    present = {*sheet.columns, *(["gpu"] if "num_gpu" in sheet.columns else ())}
    missing = [each for each in _COSTLY_TO_MISS if each in columns and each not in present]
    for heading, index in sheet.others.items():
        word = spelling(heading)[:40]
        meant = [each for each in missing if each in word] or get_close_matches(
            word, missing, 1, 0.8
        )
        if meant:
            raise InputError(
                f"{path}: line {sheet.line}, column {index + 1} ({heading}): is it {meant[0]}? "
                f"Call it that, or give it a name less like that if it is only a label"
            )
    if sheet.others:
        warn(f"{path}: these columns are read as labels: {', '.join(sheet.others)[:300]}")
    return sheet


def _without_totals(sheet: Sheet, warn: Warn) -> Iterator[Row]:
    column = "cpu" if "cpu" in sheet.columns else "cpu_milli"
    above = 0
    for row in sheet.rows():
        if spelling(row.text("name")).rstrip(":") not in ("total", "totals", "grandtotal"):
            yield row
            above += _amount(row, column)
        elif not row.text(column) or 0 < above == _amount(row, column):
            warn(f"{sheet.source}: line {row.line} is left out, as a row of totals")
        else:
            problem = f"looks like a row of totals, but its {column} is not the sum of those above"
            raise row.error("name", f"{problem}; delete or rename it")


def _optional_name(row: Row, column: str) -> str:
    if row.says_no_value(column):
        raise row.error(column, f"{row.text(column)!r} could be a name or none; empty or rename it")
    return row.text(column)


def _queue(row: Row, earlier: dict[str, str]) -> str:
    """As in the queue tree, letter case and a leading `root.` make no difference."""
    name = _optional_name(row, "queue").lower()
    first = earlier.setdefault(normalize("NFKC", name).removeprefix("root.").strip(".,; "), name)
    if first.removeprefix("root.") != name.removeprefix("root."):
        raise row.error("queue", f"{name[:80]!r} is nearly {first[:80]!r}; spell them alike")
    return first


def _model(row: Row, column: str) -> str:
    return "" if row.says_no_value(column) else row.text(column)


def _name(row: Row) -> str:
    if not (name := row.text("name")):
        raise row.error("name", "is empty")
    return name


def _labels(sheet: Sheet, row: Row) -> dict[str, str]:
    """Plugins can read a job's user as they read the columns that we do not know."""
    cells = {key.lower(): row.cells[index] for key, index in sheet.others.items()}
    return {key: text for key, text in (cells | {"user": row.text("user")}).items() if text}


def _scaled(row: Row, column: str, unit: int, limit: int, *, whole: bool = True) -> int:
    """The number in a cell, times `unit`. An empty cell is 0."""
    amount = round((row.number(column, whole=whole) or 0) * unit)
    if amount > limit:
        raise row.error(column, f"is over the limit of {limit // unit:,}")
    return amount


def _cpu_and_memory(sheet: Sheet, row: Row) -> tuple[int, int]:
    cpu, memory = sorted(sheet.columns.keys() & _AMOUNTS.keys())
    for column in (cpu, memory):
        if not row.text(column):
            raise row.error(column, "is empty; write 0 for none")
    return _amount(row, cpu), _amount(row, memory)


def _amount(row: Row, column: str) -> int:
    if column not in ("cpu", "memory"):
        unit = _MEMORY_UNITS.get(column, 1)
        return _scaled(row, column, unit, MAX_CAPACITY, whole=column != "memory_gib")
    text = row.text(column)
    if not text[-1].isalpha() or not re.match(r"[-+.0-9]", text):
        amount = _scaled(row, column, 1000 if column == "cpu" else 1, MAX_CAPACITY, whole=False)
    elif column == "cpu" and not text.endswith("m"):
        raise row.error(column, f"{text[:40]!r} is not a number of CPUs; write one like 4 or 500m")
    elif re.match(r"[1-9][0-9]{0,2}\.[0-9]{3} ?m$", text):
        raise row.error(column, f"{text!r} could hold a thousands separator; remove it")
    else:
        try:
            amount = parse_amount(column, text.replace(" ", "").removesuffix("B"))
        except ValueError as error:
            raise row.error(column, str(error)) from None
    if not 0 <= amount <= MAX_CAPACITY:
        raise row.error(column, f"{text!r} is out of range")
    if column == "memory" and 0 < amount < 2**20:
        raise row.error(column, f"{text!r} is a number of bytes; add a unit, as in 16Gi")
    return amount


def _shape(sheet: Sheet, row: Row) -> Shape:
    column = "gpu" if "gpu" in sheet.columns else "num_gpu"
    total = _scaled(row, column, CARD, MAX_CARDS * CARD, whole=column == "num_gpu")
    if not total and row.number(column):
        raise row.error(column, "is under a thousandth of a card")
    if total and row.text("gpu_milli"):
        column, each = "gpu_milli", _scaled(row, "gpu_milli", 1, CARD)
        if not each or (each < CARD and total != CARD):
            raise row.error(column, f"must be {CARD}, or from 1 up if the pod has one card")
        total = total * each // CARD
    elif total and "gpu_milli" in sheet.columns:
        raise row.error("gpu_milli", f"is empty; write {CARD} for whole cards")
    elif _scaled(row, "gpu_milli", 1, CARD):
        raise row.error(column, "must be 1 for a pod that has a gpu_milli")
    cards, share = divmod(total, CARD)
    if cards and share:
        raise row.error(column, "must be a share of one card, such as 0.5, or whole cards")
    models = {each.strip() for each in _model(row, "gpu_spec").split("|")} - {""} if total else ()
    return Shape(Demand(*_cpu_and_memory(sheet, row), cards, share), tuple(sorted(models)))


def _priority(row: Row) -> int:
    text = row.text("priority")
    if re.fullmatch(r"-[0-9]{1,9}(\.0+)?", text):
        return int(Decimal(text))
    return _scaled(row, "priority", 1, 10**9)
