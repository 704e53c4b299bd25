"""Random selectors, affinities, spread constraints and tolerations."""

from tests.differential.dice import (
    EFFECTS,
    NAMESPACES,
    NODE_LABELS,
    POD_LABELS,
    TOPOLOGY_KEYS,
    present,
)


class Selectors:
    """Everything in a pod or profile that picks out nodes or pods."""

    def __init__(self, dice, node_names):
        self.dice = dice
        self.node_names = node_names

    def expression(self, vocabulary):
        dice = self.dice
        key = dice.choice(list(vocabulary))
        operator = dice.choice(["In", "In", "NotIn", "Exists", "DoesNotExist"])
        values = dice.some(vocabulary[key]) if operator.endswith("In") else None
        return present({"key": key, "operator": operator, "values": values})

    def label_selector(self, vocabulary=POD_LABELS):
        dice = self.dice
        if dice.odds("empty selector", 0.08):
            return {}
        key = dice.choice(list(vocabulary))
        pairs = {"matchLabels": {key: dice.choice(vocabulary[key])}}
        expressions = {"matchExpressions": dice.several(lambda: self.expression(vocabulary))}
        return dice.choice([pairs, pairs, pairs, expressions, pairs | expressions])

    def node_term(self, *, may_be_malformed=False):
        dice = self.dice
        if dice.odds("empty term", 0.05):
            return {}
        expressions, fields = [], []
        if dice.odds("match fields", 0.25):
            fields = dice.several(self.name_field)
        if not fields or dice.odds("fields and labels", 0.3):
            expressions = dice.several(lambda: self.expression(NODE_LABELS))
        if dice.odds("numbers", 0.15):
            bound = dice.choice(["4", "5", "012", *["many"] * may_be_malformed])
            comparison = {"key": "generation", "operator": dice.choice(["Gt", "Lt"])}
            expressions = [*expressions[1:], comparison | {"values": [bound]}]
        return {"matchExpressions": expressions, "matchFields": fields}

    def name_field(self):
        operator = self.dice.choice(["In", "In", "NotIn"])
        name = self.dice.choice([*self.node_names, "missing"])
        return {"key": "metadata.name", "operator": operator, "values": [name]}

    def node_affinity(self, *, may_be_malformed=False):
        dice = self.dice

        def required():
            terms = dice.several(lambda: self.node_term(may_be_malformed=may_be_malformed), most=3)
            return {"nodeSelectorTerms": terms}

        def preferred():
            return dice.several(
                lambda: {"weight": dice.randint(1, 100), "preference": self.node_term()}, most=3
            )

        return _during_scheduling(
            dice.maybe("required nodes", 0.45, required),
            dice.maybe("preferred nodes", 0.7, preferred),
        )

    def pod_term(self):
        dice = self.dice
        selector = None if dice.odds("null selector", 0.04) else self.label_selector()
        term = {
            "labelSelector": selector,
            "topologyKey": dice.choice(TOPOLOGY_KEYS),
            "namespaces": dice.maybe("namespaces", 0.2, lambda: dice.some(NAMESPACES)),
            "namespaceSelector": dice.maybe(
                "namespace selector",
                0.3,
                lambda: self.label_selector({"team": ["a", "b"], "tier": ["gold"]}),
            ),
        }
        field = dice.choice(["matchLabelKeys", "mismatchLabelKeys"])
        return present(term | {field: self.label_keys(selector)})

    def label_keys(self, selector):
        if selector is None or not self.dice.odds("label keys", 0.2):
            return None
        used = {*selector.get("matchLabels", {})}
        used |= {each["key"] for each in selector.get("matchExpressions", [])}
        return [key for key in self.dice.some(POD_LABELS) if key not in used] or None

    def pod_affinity(self, feature, required_odds):
        dice = self.dice

        def weighted():
            return {"weight": dice.randint(1, 100), "podAffinityTerm": self.pod_term()}

        return _during_scheduling(
            dice.maybe(f"required {feature}", required_odds, lambda: dice.several(self.pod_term)),
            dice.maybe(f"preferred {feature}", 0.7, lambda: dice.several(weighted)),
        )

    def spread_constraints(self, *, with_selector=True):
        dice = self.dice
        kinds = [
            (key, when) for key in TOPOLOGY_KEYS for when in ("DoNotSchedule", "ScheduleAnyway")
        ]
        constraints = []
        for key, when in dice.some(kinds, most=3):
            constraint = {
                "topologyKey": key,
                "whenUnsatisfiable": when,
                "maxSkew": dice.choice([1, 1, 1, 2, 4]),
                "nodeAffinityPolicy": dice.choice([None, "Honor", "Ignore"]),
                "nodeTaintsPolicy": dice.choice([None, "Honor", "Ignore"]),
            }
            if when == "DoNotSchedule":
                constraint["minDomains"] = dice.maybe("domains", 0.3, lambda: dice.randint(1, 5))
            if with_selector and not dice.odds("null selector", 0.04):
                selector = constraint["labelSelector"] = self.label_selector()
                constraint["matchLabelKeys"] = self.label_keys(selector)
            constraints.append(present(constraint))
        return constraints

    def toleration(self):
        dice = self.dice
        key = dice.choice(
            ["", "dedicated", "dedicated", "spot", "node.kubernetes.io/unschedulable"]
        )
        operator = dice.choice(["Exists", "Equal", ""]) if key else "Exists"
        toleration = {"key": key, "operator": operator, "effect": dice.choice(["", "", *EFFECTS])}
        if operator != "Exists":
            toleration["value"] = dice.choice(["", "x", "y"])
        if toleration["effect"] == "NoExecute":
            toleration["tolerationSeconds"] = 0
        return toleration


def _during_scheduling(required, preferred):
    return present(
        {
            "requiredDuringSchedulingIgnoredDuringExecution": required,
            "preferredDuringSchedulingIgnoredDuringExecution": preferred,
        }
    )
