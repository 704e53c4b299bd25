"""The three questions, from the words of a command line or of a URL's query to their answers."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial

from moorage.history.records import By, Selection, Source
from moorage.history.stories import HistoryReport, history_report
from moorage.history.trace import TraceReport, trace_report
from moorage.history.usage import UsageReport, usage_report
from moorage.objects.duration import parse_long_duration
from moorage.objects.errors import InputError, printable, sendable

PARAMETERS = ("since", "until", "queue", "user", "job", "limit", "by", "step")
MOST_JOBS_SERVED = 10_000
_USUAL_BUCKETS = 24
_LAST_TIME = datetime(9000, 1, 1, tzinfo=UTC).timestamp()

Words = Mapping[str, str]


def ask_usage(words: Words, now: float) -> Callable[[Source], UsageReport]:
    """As the other two, it raises InputError before any source is asked."""
    if (by := words.get("by") or By.QUEUE) not in tuple(By):
        raise InputError(f"--by: {printable(by)!r} is none of {', '.join(By)}")
    step = None
    if text := words.get("step"):
        try:
            step = parse_long_duration(text)
        except ValueError as error:
            raise InputError(f"--step: {error}") from None
        if step < 1 or step % 1:
            raise InputError(f"--step: {text!r} is not a whole number of seconds above zero")
    selection = _selection(words, now, step)
    return partial(usage_report, selection=selection, by=By(by), step=step)


def ask_history(words: Words, now: float) -> Callable[[Source], HistoryReport]:
    return partial(history_report, selection=_selection(words, now), most=_limit(words), now=now)


def ask_trace(words: Words, now: float) -> Callable[[Source], TraceReport]:
    return partial(trace_report, selection=_selection(words, now), most=_limit(words), now=now)


def _selection(words: Words, now: float, step: float | None = None) -> Selection:
    # The clock of whoever asks may be behind the scheduler's, so "up to now" is left open.
    until = _time(words, "until", now, now if step else _LAST_TIME)
    usual = max((until // step - _USUAL_BUCKETS + 1) * step, 0.0) if step else 0.0
    if (since := _time(words, "since", now, usual)) >= until:
        raise InputError(f"--since: {words.get('since', '')!r} is not before --until, or now")
    queue, user, job = (as_stored(words.get(name, "")) for name in ("queue", "user", "job"))
    if (queue := queue.lower()) and queue.partition(".")[0] != "root":
        queue = f"root.{queue}"
    return Selection(since, until, queue, user, f"default/{job}" if job and "/" not in job else job)


def _time(words: Words, name: str, now: float, default: float) -> float:
    if not (text := words.get(name)):
        return default
    try:
        if text[-1] in "dhms":
            seconds = now - abs(parse_long_duration(text))
        else:
            time = datetime.fromisoformat(text)
            seconds = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        like = "2026-01-05, 2026-01-05T09:00:00Z, or 7d or 12h for that long ago"
        raise InputError(f"--{name}: {text[:60]!r} is not a time; write one like {like}") from None
    return max(0.0, min(seconds, _LAST_TIME))


def _limit(words: Words) -> int | None:
    if not (text := words.get("limit")):
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text)):
        raise InputError(f"--limit: {text[:40]!r} is not a number above zero")
    return int(text)


def as_stored(text: str) -> str:
    """A user's name is any JSON string, and PostgreSQL takes no NUL and no half of a pair."""
    return (
        text
        if len(text) < 1000 and text.isprintable()
        else sendable(text[:1000]).replace("\0", " ")
    )
