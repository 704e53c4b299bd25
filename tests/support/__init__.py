import os
from pathlib import Path

TEST_DATA = Path(os.environ.get("MOORAGE_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
