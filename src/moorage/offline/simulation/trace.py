"""Lists of nodes and of jobs: Alibaba's GPU trace, and plain CSV files like it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from moorage.objects.documents import read_file
from moorage.objects.duration import parse_duration
from moorage.objects.errors import InputError
from moorage.objects.quantity import MAX_CAPACITY, parse_amount
from moorage.offline.simulation.sheet import Row, Sheet, spelling
from moorage.plugins.gpu_packing.cards import MAX_CARDS
from moorage.plugins.gpu_packing.mix import CARD, Demand, Mix, Shape

MAX_NODES = 100_000
MAX_PODS = 1_000_000
MAX_SECONDS = 10**10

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
    "queue": "",
    "priority": "",
    "pods": "replicas gang_size",
    "gang": "pod_group",
    "creation_time": "",
    "deletion_time": "",
    "scheduled_time": "",
    "qos": "",
    "pod_phase": "",
}
_MEMORY_UNITS = {"memory_mib": 2**20, "memory_gib": 2**30}
_CLOCK = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,6}):([0-5]?[0-9]):([0-5]?[0-9])")


@dataclass(frozen=True)
class Machine:
    name: str
    cpu_milli: int
    memory: int
    cards: int
    model: str
    labels: Mapping[str, str]


@dataclass(frozen=True)
class Member:
    """One pod of a job. The pods of one row share a name."""

    name: str
    shape: Shape
    labels: Mapping[str, str]


@dataclass(eq=False)
class Job:
    """Pods that start together or not at all. Times are in seconds."""

    name: str
    arrival: float
    duration: float
    queue: str
    priority: int
    members: list[Member] = field(default_factory=list)

    @property
    def gpu_milli(self) -> int:
        return sum(each.shape.demand.gpu_milli for each in self.members)


@dataclass(frozen=True)
class Workload:
    jobs: list[Job]
    timed: bool

    @property
    def mix(self) -> Mix:
        """Sorted, so that it tells a policy nothing of the order of arrivals."""
        counts = Counter(member.shape for job in self.jobs for member in job.members)
        return dict(sorted(counts.items()))


def read_nodes(path: Path, warn: Warn) -> list[Machine]:
    sheet = _open(path, _NODE_COLUMNS, warn)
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
        machines[name] = Machine(name, *amounts, cards, row.text("model"), _labels(sheet, row))
    if not machines:
        raise InputError(f"{path}: line {sheet.line}: there are no nodes under the header")
    return list(machines.values())


def read_jobs(path: Path, warn: Warn, timed: bool | None = None) -> Workload:
    """Unless `timed` says otherwise, times count if the file has `arrival` or `duration`."""
    sheet = _open(path, _JOB_COLUMNS, warn)
    if sheet.columns.keys() & {"cpu_milli", "gpu_milli", "num_gpu"} and "gpu" not in sheet.columns:
        sheet.require("num_gpu")
        sheet.require("gpu_milli")
    if timed is None:
        timed = bool(sheet.columns.keys() & {"arrival", "duration"})
    if timed:
        sheet.require("duration", "deletion_time")
    jobs: dict[str | int, Job] = {}
    pods = 0
    for row in _without_totals(sheet, warn):
        name, gang = _name(row), row.text("gang")
        times = _times(sheet, row) if timed else (0.0, 0.0)
        own = Job(gang or name, *times, row.text("queue"), _priority(row))
        job = jobs.setdefault(gang or row.line, own)
        for column in ("queue", "priority"):
            if getattr(job, column) != getattr(own, column):
                raise row.error(column, f"differs from that of the rest of gang {gang}")
        job.arrival, job.duration = max(job.arrival, own.arrival), max(job.duration, own.duration)
        count = _scaled(row, "pods", 1, MAX_PODS) if row.text("pods") else 1
        if not count:
            raise row.error("pods", "a job has at least one pod")
        if (pods := pods + count) > MAX_PODS:
            raise InputError(f"{path}: line {row.line}: the limit is {MAX_PODS:,} pods")
        job.members += [Member(name, _shape(sheet, row), _labels(sheet, row))] * count
    if not jobs:
        raise InputError(f"{path}: line {sheet.line}: there are no pods under the header")
    return Workload(list(jobs.values()), timed)


def _open(path: Path, columns: Mapping[str, str], warn: Warn) -> Sheet:
    names = {name: name for name in columns}
    names |= {spelling(each): name for name in columns for each in (name, *columns[name].split())}
    sheet = Sheet(read_file(path), str(path), names)
    sheet.require("name")
    sheet.require("cpu_milli", "cpu")
    sheet.require("memory_mib", "memory_gib", "memory")
    for rivals in (("cpu_milli", "cpu"), (*_MEMORY_UNITS, "memory"), ("num_gpu", "gpu")):
        if len(both := [each for each in rivals if each in sheet.columns]) > 1:
            raise InputError(
                f"{path}: line {sheet.line}: has columns {' and '.join(both)}; keep one"
            )
    if sheet.others:
        warn(f"{path}: these columns are read as labels: {', '.join(sheet.others)[:300]}")
    return sheet


def _without_totals(sheet: Sheet, warn: Warn) -> Iterator[Row]:
    for row in sheet.rows():
        if spelling(row.text("name")).rstrip(":") in ("total", "totals", "grandtotal"):
            warn(f"{sheet.source}: line {row.line} is left out, as a row of totals")
        else:
            yield row


def _name(row: Row) -> str:
    if not (name := row.text("name")):
        raise row.error("name", "is empty")
    return name


def _labels(sheet: Sheet, row: Row) -> dict[str, str]:
    return {
        key.lower(): row.cells[index] for key, index in sheet.others.items() if row.cells[index]
    }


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
    if not text[-1].isalpha():
        amount = _scaled(row, column, 1000 if column == "cpu" else 1, MAX_CAPACITY, whole=False)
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
    models = {each.strip() for each in row.text("gpu_spec").split("|")} - {""} if total else ()
    return Shape(Demand(*_cpu_and_memory(sheet, row), cards, share), tuple(sorted(models)))


def _priority(row: Row) -> int:
    text = row.text("priority")
    if re.fullmatch(r"-[0-9]{1,9}(\.0+)?", text):
        return int(Decimal(text))
    return _scaled(row, "priority", 1, 10**9)


def _times(sheet: Sheet, row: Row) -> tuple[float, float]:
    start = "arrival" if "arrival" in sheet.columns else "creation_time"
    column = "duration" if "duration" in sheet.columns else "deletion_time"
    for each in (start, column):
        if each in sheet.columns and not row.text(each):
            raise row.error(each, "is empty")
    arrival = _seconds(row, start)
    if column == "duration":
        return arrival, _seconds(row, column)
    started = _seconds(row, "scheduled_time") or arrival
    return arrival, max(_seconds(row, column) - started, 0.0)


def _seconds(row: Row, column: str) -> float:
    """Seconds, `1h30m`, `1:30:00`, Slurm's `2-01:30:00`, or for a moment an ISO date."""
    text = row.text(column)
    if not re.search(r"[:hmsT]|[0-9]-", text):
        return _scaled(row, column, 1000, 1000 * MAX_SECONDS, whole=False) / 1000
    try:
        if clock := _CLOCK.fullmatch(text):
            parts = zip(clock.groups("0"), (86400, 3600, 60, 1), strict=True)
            seconds: float = sum(int(part) * unit for part, unit in parts)
        elif "-" in text[1:] and column != "duration":
            moment = datetime.fromisoformat(text)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        else:
            seconds = parse_duration(text.replace(" ", ""))
    except ValueError:
        forms = "90, 1h30m or 1:30:00" if column == "duration" else "90 or 2025-03-01 09:30:00"
        raise row.error(column, f"{text[:40]!r} is not a time; write one like {forms}") from None
    if not 0 <= seconds <= MAX_SECONDS:
        raise row.error(column, f"{text!r} is out of range")
    return seconds
