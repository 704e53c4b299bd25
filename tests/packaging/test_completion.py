import os
import subprocess
import sys
from pathlib import Path

import pytest

ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
COMPLETE = """
source <(moorage --show-completion; :)
COMP_WORDS=(moorage "$@")
COMP_CWORD=$#
_moorage_completion moorage
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["s"], ["snapshot", "simulate", "sandbox"]),
        (["plan", "--try"], ["--try-queues", "--try-config"]),
        (["plan", "--fail-on", "p"], ["pending"]),
        (["plan", "-o", ""], ["text", "json"]),
        (["plan", "clus"], []),  # which leaves file names to the shell
    ],
)
def test_bash_completes(words, offered):
    result = subprocess.run(
        ["bash", "-c", COMPLETE, "bash", *words], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert (result.stdout.split(), result.stderr) == (offered, "")
