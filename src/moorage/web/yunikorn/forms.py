"""How YuniKorn writes resources, times and empty fields."""

from typing import Any

from moorage.objects.resources import Resources

Json = dict[str, Any]


def sparse(**fields: Any) -> Json:
    """Without the fields that are empty, zero or false."""
    return {name: value for name, value in fields.items() if value}


def resource_name(name: str) -> str:
    return "vcore" if name == "cpu" else name


def bounds(resources: Resources) -> dict[str, int]:
    """A zero stays, since in a maximum it forbids the resource."""
    return {"vcore" if name == "cpu" else name: n for name, n in resources.items()}


def amounts(resources: Resources) -> dict[str, int]:
    return {"vcore" if name == "cpu" else name: n for name, n in resources.items() if n}


def percentages(used: Resources, capacity: Resources) -> dict[str, int]:
    return {
        resource_name(name): 100 * used.get(name, 0) // most
        for name, most in capacity.items()
        if most
    }


def nanos(seconds: float) -> int:
    return round(seconds * 1e6) * 1000


def duration(seconds: float) -> str:
    """As Go prints one: `1m30s`."""
    if 0 < seconds < 1:
        return f"{seconds * 1000:g}ms"
    minutes, rest = divmod(seconds, 60)
    hours, minutes = divmod(int(minutes), 60)
    head = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{head}{rest:g}s"
