"""Random histories with faults, during which the records are kept and everything is read."""

import json

import pytest

from moorage.objects.resources import total_of
from moorage.web.dashboard.building import build_page
from moorage.web.dashboard.model import Source
from moorage.web.explaining import explain
from moorage.web.pacing import at_once
from moorage.web.yunikorn import applications, health, nodes
from moorage.web.yunikorn.forms import amounts
from moorage.web.yunikorn.records import Records
from tests.histories.history import History
from tests.support.world import profiles

PACKING = {"plugins": {"multiPoint": {"enabled": [{"name": "GpuPacking"}]}}}


class UnreadHistory(History):
    def profiles(self):
        profile = PACKING if self.seed % 2 else None
        return profiles(*self.plugins, profile=profile, extenders=self.extenders)


class ReadHistory(UnreadHistory):
    records = None

    def show(self, obj, present):
        if self.records is None or self.records.engine is not self.engine:
            self.records = Records(self.engine)
        super().show(obj, present)
        self.records.changed(obj, present)

    def act(self):
        super().act()
        engine, records = self.engine, self.records
        at_once(records.tick(engine.now))
        assert all(fate.why for fate in at_once(explain(engine.view, [], [], [])).fates.values())
        assert engine.view.recount() == []
        at_once(build_page(engine.view, Source("active", ""), engine.now))
        checks = at_once(health.check(records))["HealthChecks"]
        assert all(each["Succeeded"] for each in checks[4:]), checks
        listed = json.loads(b"".join(filter(None, nodes.nodes(records))))
        assert {each["nodeID"] for each in listed} == {each.name for each in self.nodes(self.seen)}

        body = applications.applications(records.active.values(), "default")
        apps = json.loads(b"".join(filter(None, body)))
        tasks = engine.view.tasks.values()
        ours = [task.pod for task in tasks if task.profile and (task.ask or not engine.view.tree)]
        for field, bound in (("usedResource", True), ("pendingResource", False)):
            pods = [pod for pod in ours if bool(pod.spec.node_name) is bound]
            expected = amounts(total_of({**pod.requests, "pods": 1} for pod in pods))
            assert total_of(app.get(field, {}) for app in apps) == expected


@pytest.mark.parametrize("seed", range(1, 21))
def test_reading_disturbs_no_decision_and_the_records_add_up(seed):
    assert ReadHistory(seed).run().log == UnreadHistory(seed, checkers=()).run().log
