"""Moorage and the real kube-scheduler agree on random clusters.

Set MOORAGE_TEST_SEEDS to a range such as 100:300 to try other seeds.
"""

import asyncio
import os

import pytest

from tests.differential.comparison import disagreements, disagreements_of_explain
from tests.differential.generator import placement_case, preemption_case
from tests.differential.reference import consult


def seeds(usual):
    return range(*map(int, os.environ.get("MOORAGE_TEST_SEEDS", usual).split(":")))


async def compare(cluster, case, folder):
    objects, probes, verdicts = await consult(cluster, case)
    found = list(disagreements(objects, probes, verdicts, case.profiles))
    # On another thread, since the command runs an event loop of its own.
    found += await asyncio.to_thread(list, disagreements_of_explain(case, verdicts, folder))
    assert not found, "\n".join(found)


@pytest.mark.parametrize("seed", seeds("0:4"))
async def test_feasible_nodes_scores_and_messages(cluster, seed, tmp_path):
    await compare(cluster, placement_case(seed), tmp_path)


@pytest.mark.parametrize("seed", seeds("0:4"))
async def test_choice_of_victims(cluster, seed, tmp_path):
    await compare(cluster, preemption_case(seed), tmp_path)


async def test_a_wrong_answer_is_noticed(cluster):
    case = placement_case(0, probe_count=10)
    objects, probes, verdicts = await consult(cluster, case)
    without_pods = [each for each in objects if each["kind"] != "Pod"]
    found = "\n".join(disagreements(without_pods, probes, verdicts, case.profiles))
    assert ": scores of " in found
    assert ": feasible: " in found
