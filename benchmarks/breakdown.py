"""Where the time of a default training step goes: `python -m benchmarks.breakdown DATA`."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import torch
from ignite.engine import Events
from monai.engines import IterationEvents

from benchmarks.common import store
from benchmarks.suite import SETS
from benchmarks.trials import merge_arguments
from medvit.console import times
from medvit.device.runtime import synchronized_time
from medvit.settings.arguments import split_settings
from medvit.training.opening import open_training

WARM_UP_STEPS, TIMED_STEPS = 5, 25
# Each event, and the part of a step that it ends. The network's own hook ends the augmentation.
PARTS = {
    Events.GET_BATCH_COMPLETED: "Loader",
    IterationEvents.FORWARD_COMPLETED: "Forward",
    IterationEvents.LOSS_COMPLETED: "Heads and loss",
    IterationEvents.BACKWARD_COMPLETED: "Backward",
    IterationEvents.MODEL_COMPLETED: "Update",
    Events.GET_BATCH_STARTED: "The rest",
}


def measure(name: str, data: Path, folder: Path) -> dict:
    dataset = SETS[name]
    flags = split_settings(merge_arguments(dataset.arguments, f"--max_minutes {dataset.minutes}"))[1]
    settings = {**flags, "dataset_dir": data / dataset.folder, "output_dir": folder, "train::handlers": []}
    parser = open_training([], settings).parser
    trainer = parser.get_parsed_content("train::trainer")
    device = torch.device(trainer.state.device)
    seconds: Counter[str] = Counter()
    last = synchronized_time(device)

    def book(part: str) -> None:
        nonlocal last
        now = synchronized_time(device)
        seconds[part] += now - last
        last = now

    for event, part in PARTS.items():
        trainer.add_event_handler(event, lambda _, part=part: book(part))
    trainer.network.register_forward_pre_hook(lambda *_: book("Augmentation"))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=WARM_UP_STEPS), lambda: seconds.clear())
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=WARM_UP_STEPS + TIMED_STEPS), lambda: trainer.terminate())
    trainer.run()

    images = trainer.state.output["image"]
    total = sum(seconds.values())
    order = ["Loader", "Augmentation", *list(PARTS.values())[1:]]
    return {
        "model": parser.get_parsed_content("experiment").settings.model,
        "batch": f"{len(images)} of {times(images.shape[2:])}",
        "ms": round(1000 * total / TIMED_STEPS),
        "shares": {part: round(seconds[part] / total, 3) for part in order},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the suite's data sets")
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    args = parser.parse_args()
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            store("breakdown", name, measure(name, args.data, Path(folder, "run")))


if __name__ == "__main__":
    main()
