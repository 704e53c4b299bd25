"""Our default routing policy beside two of the endpoint picker's. Every figure is simulated.

    python -m bench.routing [MOONCAKE_TRACE.jsonl]

Eight simulated servers (`Hardware`'s defaults) serve llm-d's shared-prefix workload, with 1,000
output tokens a request, and the trace if one is given. Figures are means over the seeds. `llm-d`
is what llm-d recommends, and `upstream` the picker's default weights. Both get our corrected load
and our prefix index, so they may do better here than in the picker itself.
"""

import argparse
from pathlib import Path
from random import Random
from statistics import fmean

from moorage.objects.documents import read_file
from moorage.offline.simulation.serving.replay import replay
from moorage.offline.simulation.serving.traces import Arrival, Trace, read_trace
from moorage.routing.policy import RoutingPolicy
from moorage.routing.presets import preset

RATES = "3,10,13,15,20,30,60"
SPEEDS = "0.5,1,1.5,2,2.5"
REQUESTS = 4000
POLICIES = "default", "llm-d", "upstream"


def shared_prefix_trace(per_second: float, count: int, *, seed: int = 0) -> Trace:
    """llm-d's benchmark: 150 groups share 6,000 tokens each, and ask five questions of 1,200."""
    random, now, arrivals = Random(seed), 0.0, []
    for _ in range(count):
        now += 1000 * random.expovariate(per_second)
        group, question = random.randrange(150), random.randrange(5)
        ids = *range(10 * group, 10 * group + 5), 10 * group + 5 + question
        arrivals.append(Arrival(now, 7200, 1000, ids))
    return Trace(arrivals, block_tokens=1200)


def compare(label: str, traces: list[Trace], speed: float = 1) -> None:
    figures = []
    for name in POLICIES:
        runs = [
            replay(trace, RoutingPolicy(preset(name), name), speed=speed, seed=seed)
            for seed, trace in enumerate(traces)
        ]
        fields = "ttft_p90", "ttft_p99", "cache_hit_ratio"
        figures.append([fmean(getattr(run, field) for run in runs) for field in fields])
    columns = "".join(f"{p90:10.4f}{p99:8.2f}{hits:7.1%}" for p90, p99, hits in figures)
    ratios = "".join(f"{figures[0][0] / other[0]:7.3f}" for other in figures[1:])
    print(f"{label:22}{columns}{ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace", nargs="?", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="for the shared-prefix workload")
    parser.add_argument("--rates", default=RATES, help="its requests a second, with commas")
    parser.add_argument("--speeds", default=SPEEDS, help="the trace's, with commas")
    args = parser.parse_args()
    print(f"{'Simulated TTFT, s':22}" + "".join(f"{name:^25}" for name in POLICIES))
    print(" " * 22 + "       p90     p99   hits" * len(POLICIES) + "    p90 ratios")
    for rate in map(float, filter(None, args.rates.split(","))):
        traces = [shared_prefix_trace(rate, REQUESTS, seed=100 + i) for i in range(args.seeds)]
        compare(f"shared prefixes, {rate:g}/s", traces)
    if args.trace:
        trace = read_trace(read_file(args.trace), str(args.trace))
        for speed in map(float, args.speeds.split(",")):
            compare(f"trace at {speed:g}x", [trace], speed)


if __name__ == "__main__":
    main()
