"""Other projects' own CRDs, from the folder `batch/crds` of the test data."""

import re
from functools import cache

import yaml

from tests.support import TEST_DATA
from tests.support.sandbox import definition


@cache
def definition_of(kind):
    """Where the test data lacks it, one with no schema."""
    made = definition(kind, {"status": {}})
    made["spec"]["scope"] = "Namespaced" if kind.NAMESPACED else "Cluster"
    named = re.compile(rf"^  name: {re.escape(made['metadata']['name'])}$", re.MULTILINE)
    for path in sorted((TEST_DATA / "batch" / "crds").glob("*.yaml")):
        for document in path.read_text().split("\n---\n"):
            if named.search(document):  # each takes a second to parse
                return yaml.load(document, yaml.CSafeLoader)
    return made
