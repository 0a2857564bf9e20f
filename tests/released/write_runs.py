"""Run by the released code: writes one of each thing that users store. Arguments: the data, a folder."""

import json
import shutil
import sys
from pathlib import Path

from matplotlib.figure import Figure
from medvit.bundle.cross_validation import cross_validate
from medvit.bundle.export import export

import medvit

Figure.draw = lambda *_: None  # no test looks at these pictures
export.__globals__["write_onnx"] = lambda *_: 0.0  # nor does today's code read this file
data, folder = map(Path, sys.argv[1:])
settings = {**json.loads((folder / "settings.json").read_text()), "dataset_dir": data}
assert Path(medvit.__file__).is_relative_to(Path.cwd())

run = medvit.train(output_dir=folder / "finished", **settings)
medvit.predict(run, data, folder / "finished_predictions")
export(run, folder / "exported")

# What a job that was killed after its first validation leaves.
shutil.copytree(run, folder / "interrupted", ignore=shutil.ignore_patterns("eval", "models", "docs"))
max((folder / "interrupted" / "checkpoints").iterdir()).unlink()

cross_validate([], {**settings, "num_folds": 2, "output_dir": folder / "cv"})
medvit.predict(folder / "cv", data, folder / "cv_predictions")
(folder / "cv_interrupted").mkdir()
shutil.copytree(folder / "cv" / "fold_0", folder / "cv_interrupted" / "fold_0")

if "largest_component" in settings:  # for one task, with a plan that is not the parent's
    tuned = medvit.train(output_dir=folder / "tuned", pretrained=run, spacing=0.8, **settings)
    shutil.copytree(tuned, folder / "tuned_interrupted", ignore=shutil.ignore_patterns("eval", "models", "docs"))
    max((folder / "tuned_interrupted" / "checkpoints").iterdir()).unlink()
