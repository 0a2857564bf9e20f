"""`make gpu-check`: all that a GPU has to show, without a network.

Each stage has a time limit, and writes its own file into the results folder as it goes. One that fails or runs out of
time does not stop the others. Without a GPU it is a rehearsal, whose results go to a temporary folder.
The stages beside nnU-Net are skipped unless its environment or its wheels are there.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks import nnunet_environment, timing
from benchmarks.accuracy import HIPPOCAMPUS, OPENKBP
from medvit.atomic import write_json

ROOT = Path(__file__).parents[1]
# The most seconds for each stage, the most telling first. They add up to under ten minutes.
LIMITS = {"tests": 165, "doctor": 70, "step": 70, "hippocampus": 140, "openkbp": 150}
LIMITS |= {"nnunet_hippocampus": 540, "nnunet_openkbp": 570}  # each of these is under ten minutes more
MINUTES = 1.6  # of training, so that with preparation and scores a run is near two
REHEARSAL_FACTOR = 4
SETS = {"hippocampus": HIPPOCAMPUS, "openkbp": OPENKBP}


def stages(data: Path | None, folder: Path, name: str, rehearsal: bool) -> Iterator[tuple[str, list[object]]]:
    """Each stage's module and arguments."""
    # Other files import libraries that these tests do without.
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    tests = [path.relative_to(ROOT) for path in files if "mark.gpu" in path.read_text(encoding="utf-8")]
    only = ["-k", "planted or on_the_host"] if rehearsal else ["--numprocesses", "auto", "--maxprocesses", 8]
    yield "tests", ["pytest", "-m", "gpu", "-v", "--tb=short", "-p", "benchmarks.instant_failures", *only, *tests]
    yield "doctor", ["medvit", "doctor", "--minutes", 0, "--output", folder / f"doctor_{name}.json"]
    brief = ["--repeats", 1, "--training_only"] if rehearsal else ["--repeats", 5]
    yield "step", ["benchmarks.step", "--only", "segmentation", *brief, "--output", folder / f"step_{name}.json"]
    minutes, output = ["--minutes", 0.1 if rehearsal else MINUTES], ["--output", folder / f"accuracy_{name}.json"]
    real = [trial for trial in ("hippocampus", "openkbp") if data and (data / SETS[trial]).is_dir()]
    for trial in real[: 1 if rehearsal else None]:
        yield trial, ["benchmarks.accuracy", data, "--only", f"gpu_check/{trial}", *minutes, *output]
    if not real:
        yield "hippocampus", ["benchmarks.accuracy", ROOT, "--only", "gpu_check/phantoms", *minutes, *output]


def nnunet_stages(
    data: Path | None, output: Path, logs: Path, environment: Path, rehearsal: bool
) -> Iterator[tuple[str, list[object] | str]]:
    """Each stage's module and arguments, or else the reason to skip it."""
    budgets = ["--medvit", 0.05, "--nnunet", 0.05, "--cases", 12] if rehearsal else ["--medvit", 0.25, 1, "--nnunet", 3]
    for name, folder in SETS.items():
        stage = f"nnunet_{name}"
        if not (data and (data / folder).is_dir()):
            yield stage, f"no {folder} was given"
        elif not nnunet_environment.works_offline(environment):
            yield stage, f"nnU-Net is neither in {environment} nor in {nnunet_environment.WHEELS}; see make wheels"
        elif rehearsal and name != "hippocampus":
            yield stage, "it is too slow to rehearse"
        else:
            places = ["--environment", environment, "--runs", logs / stage, "--output", output]
            yield stage, ["benchmarks.nnunet", data, "--set", name, *budgets, *places]


def run_stage(command: list[object], log: Path, limit: float, rehearsal: bool) -> str:
    environment = {
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "MEDVIT_REHEARSAL": "1" * rehearsal,
    }
    environment |= {"OMP_NUM_THREADS": "1"} if "pytest" in command else {}
    with log.open("w") as file, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        environment["XDG_CACHE_HOME"] = cache  # so that the user's own profile neither counts nor changes
        words = [sys.executable, "-m", *map(str, command)]
        process = subprocess.Popen(words, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True)
        try:
            return "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="holds Task04_Hippocampus or openkbp; else phantoms serve")
    parser.add_argument("--simulate", action="store_true", help="rehearse on the simulated GPU")
    parser.add_argument("--only", nargs="+", choices=LIMITS, default=list(LIMITS))
    parser.add_argument("--nnunet_environment", type=Path, default=nnunet_environment.ENVIRONMENT)
    args = parser.parse_args()
    if args.data and not any((args.data / name).is_dir() for name in SETS.values()):
        parser.error(f"{args.data} holds neither {' nor '.join(SETS.values())}")
    rehearsal = args.simulate or not torch.cuda.is_available()
    hardware = timing.hardware("cpu" if rehearsal else "cuda")
    name = timing.result_path("", hardware).stem.lstrip("_")
    folder = Path(tempfile.mkdtemp(prefix="medvit-rehearsal-")) if rehearsal else timing.RESULTS
    logs = ROOT / "runs" / time.strftime("gpu-check-%Y%m%d-%H%M%S")
    logs.mkdir(parents=True)
    print(f"{'A rehearsal, which measures nothing. ' * rehearsal}Results go to {folder}, and logs to {logs}.")
    report: dict = {"hardware": hardware, "stages": {}}
    data = args.data and args.data.resolve()
    peer = nnunet_stages(data, folder / f"nnunet_{name}.json", logs, args.nnunet_environment.resolve(), rehearsal)
    for stage, command in [*stages(data, folder, name, rehearsal), *peer]:
        if stage not in args.only:
            continue
        if isinstance(command, str):
            report["stages"][stage] = {"result": "skipped"}
            print(f"{stage}: skipped, as {command}.", flush=True)
        else:
            start, log = time.monotonic(), logs / f"{stage}.log"
            command = ["tests.pretend_cuda"] * (args.simulate and stage != "tests") + command
            result = run_stage(command, log, LIMITS[stage] * (REHEARSAL_FACTOR if rehearsal else 1), rehearsal)
            failed = sorted(set(re.findall(r"^FAILED (\S+)$", log.read_text(), re.M)))
            report["stages"][stage] = {"result": result, "seconds": round(time.monotonic() - start), "failed": failed}
            print(f"{stage}: {result} in {report['stages'][stage]['seconds']} s", flush=True)
        write_json(folder / f"gpu-check_{name}.json", report)
    sys.exit(any(stage["result"] not in ("passed", "skipped") for stage in report["stages"].values()))


if __name__ == "__main__":
    main()
