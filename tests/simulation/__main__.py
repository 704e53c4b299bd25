import sys
import traceback

from tests.simulation.history import History

first, last = int(sys.argv[1]), int(sys.argv[-1])
failed = 0
for seed in range(first, last + 1):
    try:
        History(seed).run()
    except Exception as error:
        failed += 1
        print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
        if first == last:
            traceback.print_exc()
print(f"{last + 1 - first - failed} passed, {failed} failed")
sys.exit(bool(failed))
