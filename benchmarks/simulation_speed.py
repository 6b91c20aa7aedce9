"""Count the training examples that one core simulates per second, here and in release 0.2.0.

    python -m benchmarks.simulation_speed

Both run at the same time, on procedural bodies. Each example is a network's whole input and target, and no two share a
simulated kidney.
"""

import json
import os
import subprocess
import sys

from benchmarks.cohorts import WORK_DIRECTORY
from benchmarks.releases import ROOT, unpack_release

WARM_UP_CALLS = 8
DURATION_S = 15

# Each script defines `jobs`: by name, a function of a seed that returns the number of examples that it simulated.
RELEASE_SCRIPT = """
from benchmarks import abdomen_training as abdomen, dce_training as dce
from renalkit.simulate.procedural import procedural_body
anatomy, body = abdomen.invented_anatomy(7001), procedural_body(np.random.default_rng(7001))
dce.DRAWS, dce.MEASURED_SHARE = 1, 0
def simulate_abdomen(localiser_share, seed):
    abdomen.LOCALISER_SHARE = localiser_share
    return len(list(abdomen.simulate(anatomy, np.random.default_rng(seed))))
jobs = {
    "CT and MRI, segmenter": lambda seed: simulate_abdomen(0, seed),
    "CT and MRI, localiser": lambda seed: simulate_abdomen(1, seed),
    "DCE, both stages": lambda seed: len(list(dce.simulate([], body, np.random.default_rng(seed)))),
}
"""
CURRENT_SCRIPT = """
from renalkit.workflow import parsed_config
datasets = {}
for name in ("abdomen", "dce"):
    parser = parsed_config(f"pretrain_{name}.yaml", None)
    parser["procedural_count"] = 1
    datasets[name] = [parser.get_parsed_content(f"{stage}::dataset") for stage in ("locate", "train")]
jobs = {
    "CT and MRI, segmenter": lambda seed: bool(datasets["abdomen"][1][seed]),
    "CT and MRI, localiser": lambda seed: bool(datasets["abdomen"][0][seed]),
    "DCE, both stages": lambda seed: bool(datasets["dce"][seed % 3 > 0][seed]),
}
"""
TIMING_SCRIPT = f"""
from renalkit.threads import keep_freed_memory
keep_freed_memory()
rates = {{}}
for name, job in jobs.items():
    for seed in range({WARM_UP_CALLS}):
        job(seed)
    print(flush=True), input()
    start_s, example_count = time.process_time(), 0
    while time.process_time() < start_s + {DURATION_S}:
        example_count += job(seed := seed + 1)
    rates[name] = example_count / (time.process_time() - start_s)
print(json.dumps(rates))
"""


def main() -> None:
    processes = []
    for root, script in ((unpack_release("0.2.0", WORK_DIRECTORY / "0.2.0"), RELEASE_SCRIPT), (ROOT, CURRENT_SCRIPT)):
        command = [sys.executable, "-c", "import json, time, numpy as np" + script + TIMING_SCRIPT]
        environment = os.environ | {"PYTHONPATH": str(root / "bundle"), "OMP_NUM_THREADS": "1"}
        pipe = subprocess.PIPE
        processes.append(subprocess.Popen(command, cwd=root, env=environment, stdin=pipe, stdout=pipe, text=True))
    # Start each job in both processes at once, so that they share the machine's load.
    while (lines := [process.stdout.readline() for process in processes if process.stdout]) == ["\n", "\n"]:
        for process in processes:
            print(file=process.stdin, flush=True)
    release_rates, rates = map(json.loads, lines)
    for name, rate in rates.items():
        print(f"{name}: {rate:.1f} a second, against {release_rates[name]:.1f}: {rate / release_rates[name]:.1f}x")


if __name__ == "__main__":
    main()
