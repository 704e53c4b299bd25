"""On random full clusters, each cause is checked by editing the input and planning again.

MOORAGE_TEST_SEEDS=500 tries more clusters.
"""

import json
import os
from collections import Counter

import pytest

from moorage.offline import explaining
from tests.offline.random_clusters import GPU, full_cluster

SEEDS = int(os.environ.get("MOORAGE_TEST_SEEDS", "16"))
PLENTY = 1000


def end_minimum_run_times(cluster, job):
    for queue in cluster.queues.values():
        queue["properties"].pop("moorage.dev/min-run-time", None)


def drop_others_guarantees(cluster, job):
    for name, queue in cluster.queues.items():
        queue["guaranteed"] = queue["guaranteed"] if name == job.queue else {}


def outrank_all(cluster, job):
    job.priority = 99


def move_own_queues_jobs(cluster, job):
    cluster.queues["elsewhere"] = {"guaranteed": {}, "max": {}, "properties": {}}
    for other in cluster.running:
        other.queue = "elsewhere" if other.queue == job.queue else other.queue


def enable_preemption(cluster, job):
    for queue in cluster.queues.values():
        queue["properties"].pop("preemption.policy", None)


def guarantee_plenty(cluster, job):
    cluster.queues[job.queue] |= {"guaranteed": {GPU: PLENTY}, "max": {}}


def let_it_preempt(cluster, job):
    job.may_preempt = True


# What protects running pods, in the order in which a cause considers it, and how to lift each.
PROTECTIONS = {
    "min_run_time": end_minimum_run_times,
    "guaranteed": drop_others_guarantees,
    "outranked": outrank_all,
    "own_queue": move_own_queues_jobs,
    "out_of_reach": enable_preemption,
}
NO_RIGHT = {
    "may_not_preempt": let_it_preempt,
    "no_guarantee": guarantee_plenty,
    "beyond_guarantee": guarantee_plenty,
}


class Checker:
    def __init__(self, moorage, folder):
        self.moorage, self.path, self.checked = moorage, folder / "cluster.json", Counter()

    def run(self, command, cluster, *flags):
        self.path.write_text(json.dumps(cluster.manifests()))
        result = self.moorage(command, self.path, *flags, "-o", "json")
        assert result.code == 0, result.err
        return result.json

    def cause(self, cluster, job):
        """None if the job starts."""
        found = self.run("plan", cluster)
        waits = [each for each in found.get("jobs", ()) if each["job"] == job.key and each["cause"]]
        assert waits or job.first_pod in found["placed"]
        return waits[0]["cause"] if waits else None

    def settled(self, cluster):
        """With all done that the scheduler would do, so that only those wait that have to."""
        while (found := self.run("plan", cluster))["placed"] or found["evicted"]:
            cluster = cluster.only(j for j in cluster.jobs if j.first_pod not in found["evicted"])
            for job in cluster.waiting:
                if job.first_pod in found["placed"]:
                    job.nodes = [found["placed"][f"{job.key}-{n}"] for n in range(job.pods)]
        return cluster

    def after(self, cluster, job, *edits):
        """Its cause with no other job waiting, and these edits."""
        edited = cluster.only([*cluster.running, job])
        for edit in edits:
            edit(edited, edited.job(job.key))
        return self.cause(edited, job)

    def check(self, cluster, job, cause, holders):
        self.checked.update([cause["outlook"], cause["kind"], *cause["details"]])
        if cause["kind"] == "gate":
            assert self.after(cluster, job, lambda _, own: setattr(own, "gated", False)) != cause
            return
        emptied = cluster.only([job])
        emptied.windows = {}
        impossible = self.cause(emptied, job) is not None
        if (
            impossible
            and job.in_one_rack
            and len(cluster.queues.get(job.queue, {}).get("max", ())) > 1
        ):
            return  # a limit: quota by model is not set against the models in each rack
        assert impossible == (cause["outlook"] == "never")
        if cause["outlook"] == "not_its_turn":
            self.check_turn(cluster, job, cause, holders)
        elif cause["outlook"] == "not_yet":
            self.check_holders(cluster, job, cause, holders)
            self.check_details(cluster, job, cause)

    def check_turn(self, cluster, job, cause, holders):
        assert holders and all(not cluster.job(each["job"]).nodes for each in holders)
        alone = self.after(cluster, job)
        # Reserved quota is asked about before the nodes are.
        assert alone is None or (alone["outlook"] == "not_yet" and "quota" in cause["message"])

    def check_holders(self, cluster, job, cause, holders):
        if "window" in cause["details"]:
            return
        gone = {each["job"] for each in holders}
        assert gone and all(cluster.job(key).nodes for key in gone)
        rest = cluster.only(each for each in cluster.jobs if each.key not in gone)
        after = self.after(rest, job)
        assert after is None or after["message"] != cause["message"]
        assert after is None or "quota" in (cause["kind"], after["kind"]) or "@" in cause["message"]

    def check_details(self, cluster, job, cause):
        alone = self.after(cluster, job)
        for code in cause["details"]:
            if code in PROTECTIONS and alone:
                lifts = list(PROTECTIONS.values())[: list(PROTECTIONS).index(code) + 1]
                assert self.after(cluster, job, *lifts[:-1]), "a lesser rule was in its way"
                assert self.after(cluster, job, *lifts) is None
            elif code in NO_RIGHT:
                lifts = [each for each in PROTECTIONS.values() if each is not move_own_queues_jobs]
                assert self.after(cluster, job, *lifts), "it had the right"
                lifts = (let_it_preempt, *lifts)
                lifts += (guarantee_plenty, move_own_queues_jobs) if cluster.queues else ()
                assert self.after(cluster, job, *lifts) is None or cluster.windows
            elif code == "held_by_services":
                services = cluster.only([job, *(each for each in cluster.running if each.service)])
                services.jobs[0].may_preempt = False
                assert self.cause(services, job)
            elif code == "window":
                assert alone
                assert self.after(cluster, job, lambda edited, _: edited.windows.clear()) != alone
        assert alone, "other waiting jobs were in its way"


@pytest.fixture(scope="module")
def checked():
    """Fails if the clusters have stopped giving some cause."""
    counts = Counter()
    yield counts
    if counts["clusters"] >= 16:
        wanted = {"never", "not_yet", "not_its_turn", "quota", "window", "held_by_services"}
        wanted |= {"gang_too_large", "pod_too_large", "no_such_label", *PROTECTIONS, *NO_RIGHT}
        assert wanted - counts.keys() == set()
        print(dict(counts))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_cause_is_true_and_is_the_same_everywhere(
    moorage, check_remedies, tmp_path, checked, seed, monkeypatch
):
    by_trials = seed % 7 != 0
    if by_trials:  # as on a large cluster
        monkeypatch.setattr(explaining, "_SMALL_BUDGET", 0)
    checker = Checker(moorage, tmp_path)
    cluster = checker.settled(full_cluster(seed))
    explained, planned = checker.run("explain", cluster), checker.run("plan", cluster)
    line = {each["job"]: each["reason"] for each in checker.run("queue", cluster)["jobs"]}
    for job in cluster.waiting:
        why = explained["why"][job.first_pod]
        message = why["cause"]["message"]
        assert message == planned["pending"][job.first_pod]
        assert message == line.get(job.key, line.get(job.first_pod))
        try:
            checker.check(cluster, job, why["cause"], explained["holders"][why["job"]])
        except AssertionError as error:
            error.add_note(f"{job}\n{message}")
            raise
        # A trial promises a start only if the job is next in the queue.
        tried = cluster.only([*cluster.running, job]) if by_trials else cluster
        own = {key: each for key, each in explained["why"].items() if each["job"] == why["job"]}
        check_remedies(tried.manifests(), own)
    checked.update(checker.checked, clusters=1)
