"""Whether `medvit tune` recovers from a learning rate that is 30 times too low, on fold 0 of the hippocampus."""

import medvit
from benchmarks.accuracy import HIPPOCAMPUS, SEEDS
from benchmarks.common import parser_for, store
from medvit.io.documents import read_json
from medvit.io.tables import read_own_table
from medvit.networks.presets import PRESETS

MODEL = "iformer_nano"


def main() -> None:
    parser = parser_for(__doc__, list(map(str, SEEDS)))
    parser.add_argument("--minutes", type=float, default=2.5)
    args = parser.parse_args()
    for seed in args.only:
        settings = {"model": MODEL, "learning_rate": PRESETS[MODEL].learning_rate / 30, "seed": int(seed)}
        settings |= {"max_minutes": args.minutes, "trial_minutes": args.minutes / 8}
        root = medvit.tune(dataset_dir=args.data / HIPPOCAMPUS, output_dir=args.runs / f"search_{seed}", **settings)
        found, trials = read_json(root / "search.json"), read_own_table(root / "trials.csv")
        store("search", seed, {"trials": len(trials), **{key: found[key] for key in ("scores", "best", "minutes")}})


if __name__ == "__main__":
    main()
