"""Applies to a gang the topology that any project's annotations give it, and then our own."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from moorage.jobs.annotations import annotated
from moorage.jobs.convention import Convention, Lookup, Membership
from moorage.jobs.model import REQUIRED_TOPOLOGY, JobError, JobSettings, JobSpec
from moorage.jobs.topology import NO_LEVELS, Levels, Slice, bound_by, bound_by_pods
from moorage.jobs.workload import Workload
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

_SETTINGS = JobSettings()


class Marks:
    """For one reading of one gang. `pods` are its members, oldest first."""

    def __init__(
        self,
        gang: Membership,
        pods: Sequence[Pod],
        readers: Iterable[Convention[Any]],
        objects: Lookup,
    ) -> None:
        self._gang, self._pods, self._objects = gang, pods, objects
        # A project that made the group has put what its annotations say into the group's fields.
        self._readers = [each for each in readers if each is not gang.convention or not each.kind]
        self._keys = {key for each in self._readers for key in each.marked_by}

    @cached_property
    def _roles(self) -> dict[str, str]:
        find = self._gang.convention.membership
        return {pod.name: own.role if (own := find(pod, _SETTINGS)) else "" for pod in self._pods}

    def _levels(self, said: Mapping[str, str]) -> Levels:
        if self._keys.isdisjoint(said):
            return NO_LEVELS
        for reader in self._readers:
            if (levels := reader.levels(said, self._objects)) != NO_LEVELS:
                return levels
        return NO_LEVELS

    def _with_role(self, role: str) -> list[Pod]:
        return [pod for pod in self._pods if not role or self._roles[pod.name] == role]

    def applied(self, spec: JobSpec, carriers: Sequence[Object]) -> JobSpec:
        """`carriers` are the objects that speak for the whole gang. Raises JobError."""
        pods, derived = self._pods, self._gang.convention.derived
        of_pods = [self._levels(pod.annotations) for pod in pods]
        of_gang = [self._levels(each.annotations) for each in carriers]
        if spec.placeholders:
            if any(each.required or each.slices for each in of_pods):
                raise JobError(f"task groups take a topology only from {REQUIRED_TOPOLOGY}")
            return annotated(spec, carriers, pods, dict)
        for levels in dict.fromkeys(each for each in of_gang if each != NO_LEVELS):
            spec = bound_by(spec, "", (), levels._replace(slices=()))
            if levels.slices:  # they are cut from the workers
                ((role, _),) = Counter(reversed(self._roles.values())).most_common(1)
                role = role if role in spec.paths else ""
                spec = bound_by(spec, role, self._with_role(role), Levels(slices=levels.slices))
        if any(each != NO_LEVELS for each in of_pods):
            spec = bound_by_pods(spec, pods, self._roles, of_pods)
        if carriers and isinstance(carriers[-1], Workload):
            spec = self._in_units(spec, carriers[-1])
        return annotated(spec, carriers, pods, lambda: self._roles if derived else {})

    def _in_units(self, spec: JobSpec, workload: Workload) -> JobSpec:
        for each in workload.replica_sets("".join(self._gang.part)):
            levels, path = self._levels(each.unit_annotations), spec.paths.get(each.role)
            if not (each.unit and path):
                continue
            whole = each.minimum is not None and each.minimum % each.unit == 0
            optional = each.unit > 1 and whole and not path[-1].groups
            if optional or levels != NO_LEVELS:
                slices = Slice(each.unit, levels.required, levels.preferred), *levels.slices
                spec = bound_by(spec, each.role, self._with_role(each.role), Levels(slices=slices))
        return spec
