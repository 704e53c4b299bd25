"""Random scheduler profiles."""

from tests.differential.dice import GPU, HUGEPAGES, NATIVE


def scoring_strategy(dice):
    names = ["cpu", "memory", "ephemeral-storage", GPU, NATIVE, HUGEPAGES]
    strategy = {
        "type": dice.choice(["LeastAllocated", "MostAllocated", "RequestedToCapacityRatio"]),
        "resources": [{"name": n, "weight": dice.randint(1, 100)} for n in dice.some(names, 0, 5)],
    }
    if strategy["type"] == "RequestedToCapacityRatio":
        shape = [
            {"utilization": utilization, "score": dice.randint(0, 10)}
            for utilization in sorted(dice.some([0, 7, 30, 55, 80, 100], 1, 4))
        ]
        strategy["requestedToCapacityRatio"] = {"shape": shape}
    return strategy


def profile(dice, selectors, name):
    balanced = dice.some(["cpu", "memory", "ephemeral-storage", GPU, HUGEPAGES], 1, 5)
    defaults = dice.choice([[], *[selectors.spread_constraints(with_selector=False)] * 4])
    args = {
        "NodeResourcesFit": {
            "scoringStrategy": scoring_strategy(dice),
            "ignoredResources": dice.some([GPU, NATIVE, "cpu"], 0, 1),
            "ignoredResourceGroups": dice.some(["vendor.io", "test.kubernetes.io"], 0, 1),
        },
        "NodeResourcesBalancedAllocation": {"resources": [{"name": n} for n in balanced]},
        "NodeAffinity": {"addedAffinity": selectors.node_affinity()},
        "PodTopologySpread": {"defaultingType": "List", "defaultConstraints": defaults},
        "InterPodAffinity": {
            "hardPodAffinityWeight": dice.choice([0, 1, 37, 100]),
            "ignorePreferredTermsOfExistingPods": dice.choice([False, True]),
        },
    }
    scorers = [*args, "TaintToleration", "ImageLocality"]
    filters = ["TaintToleration", "NodePorts", "NodeResourcesFit", "InterPodAffinity"]

    def weighted():
        return [{"name": n, "weight": dice.choice([0, 2, 7])} for n in dice.some(scorers, 0, 2)]

    plugins = {
        "multiPoint": {"enabled": weighted()},
        "score": {"enabled": weighted()},
        "filter": {"enabled": [{"name": name} for name in dice.some(filters, 0, 2)]},
    }
    if dice.odds("disabled", 0.3):
        # kube-scheduler fails every pod if a plugin filters or scores without its earlier points.
        listed = {each["name"] for point in plugins.values() for each in point["enabled"]}
        unlisted = [name for name in scorers if name not in listed]
        plugins[dice.choice(["multiPoint", "score"])]["disabled"] = [
            {"name": dice.choice(unlisted)}
        ]
    config = [{"name": name, "args": args[name]} for name in dice.some(args, 2, 5)]
    return {"schedulerName": name, "plugins": plugins, "pluginConfig": config}
