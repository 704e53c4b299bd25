import sys
import traceback
from multiprocessing import Pool

from tests.histories.history import History


def problem(seed):
    try:
        History(seed).run()
    except Exception as error:
        return f"seed {seed}: {type(error).__name__}: {error}", traceback.format_exc()
    return None


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]), int(sys.argv[-1]) + 1)
    failed = 0
    with Pool() as pool:
        for summary, trace in filter(None, pool.imap(problem, seeds, chunksize=10)):
            failed += 1
            print(trace if len(seeds) == 1 else summary, flush=True)
    print(f"{len(seeds) - failed} passed, {failed} failed")
    sys.exit(bool(failed))
