"""`medvit explain`: Grad-CAM, attention and spectra of a trained run, for one scan."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medvit.bundle.commands import plain_errors
from medvit.bundle.run_folder import RunFolder, check_outside
from medvit.bundle.workflows import open_run
from medvit.console import say, warn
from medvit.data.orientation import from_ras, to_ras
from medvit.data.plan import Plan
from medvit.data.volumes import read_image, write_volume
from medvit.engines.inferers import logits_in_slabs, pad
from medvit.engines.scorers import DiceScorer
from medvit.errors import MedvitError, check_choice
from medvit.reports.explain import attention_map, grad_cam
from medvit.reports.plots import save_figure, spectra_figure
from medvit.reports.slices import View, planes_figure
from medvit.reports.spectra import spectra
from medvit.transforms.preprocess import FitWhole
from medvit.transforms.resample import resize

ENDINGS = ("gradcam.nii.gz", "gradcam.png", "attention.nii.gz", "attention.png", "spectra.png")


class _Probe:
    """A run's network and one input for it: the whole scan, or a segmenter's window around what it finds."""

    def __init__(self, run: RunFolder, image: Path, target: str | None, settings: Mapping[str, Any]) -> None:
        parser = open_run(run, **settings, dataset_dir=image).parser
        self.plan: Plan = parser.get_parsed_content("plan")
        self.overwrite = parser["request"].settings.overwrite
        scans = parser.get_parsed_content("dataset")
        if len(scans) != 1:
            raise MedvitError(f"{image} holds {len(scans)} scans. Give one.")
        self.data, self.network = scans[0], parser.get_parsed_content("network")
        for warning in self.data["warnings"]:
            warn(warning)
        self.names = list(self.plan.regions or self.plan.classes)
        if target is not None:
            check_choice("target", target, self.names)
        volume, device = self.data["image"], parser["device"]
        slabs = logits_in_slabs(parser.get_parsed_content("inferer"), volume[None], self.network, device, "fp32")
        with torch.no_grad():
            if self.plan.segments:
                self._choose_window(volume, torch.cat(list(map(DiceScorer(self.plan).decide, slabs))).int(), target)
            else:
                self.target = int(next(slabs).argmax()) if target is None else self.names.index(target)
                self.input = volume[None]
        self.input = self.input.to(device)

    def _choose_window(self, volume: Tensor, found: Tensor, target: str | None) -> None:
        first, members = 0 if self.plan.regions else 1, torch.tensor(self.plan.membership).bool()
        sizes = (torch.bincount(found.flatten(), minlength=len(members))[:, None] * members).sum(0)
        self.target = first + int(sizes.argmax()) if target is None else self.names.index(target)
        where = (members[:, self.target][found] if self.plan.regions else found == self.target).nonzero()
        shape, roi = np.array(volume.shape[1:]), np.array(self.plan.roi_size)
        centre = where.median(0).values.numpy() if len(where) else shape // 2
        start = np.where(shape < roi, (shape - roi) // 2, np.clip(centre - roi // 2, 0, np.maximum(shape - roi, 0)))
        # Negative padding crops.
        self.pads = [int(side) for pair in zip(-start[::-1], (start + roi - shape)[::-1], strict=True) for side in pair]
        self.input = pad(volume, self.pads, self.plan.crop)[None]

    def restore(self, heat: Tensor) -> np.ndarray:
        """A map over the input, on the scan's grid in RAS order."""
        heat, geometry = heat[None].cpu(), self.data["geometry"]
        if self.plan.segments:
            whole = np.zeros((1, *geometry.shape), np.float32)
            whole[:, *geometry.kept] = resize(F.pad(heat, [-side for side in self.pads]), geometry.kept_shape).numpy()
            return whole
        return FitWhole(self.plan).restore(heat, geometry).numpy()


def explain(run: Path, image: Path, settings: Mapping[str, Any]) -> Path:
    """`target` names the class, by default the predicted or largest one. `versus` adds another run's spectra."""
    settings = dict(settings)
    target, versus, output = (settings.pop(key, None) for key in ("target", "versus", "output_dir"))
    if output is None:
        raise MedvitError("output_dir is not set. Add --output_dir FOLDER.")
    output = Path(output).expanduser()
    check_outside(output, image, "output_dir")
    with plain_errors():
        folder = RunFolder.trained(run)
        probe = _Probe(folder, image, target, settings)
        case, name = probe.data["case"], probe.names[probe.target]
        if output.resolve() == case.images[0].parent.resolve():
            raise MedvitError(
                f"output_dir: {output} holds the scan, and its maps would pass for scans. Choose another."
            )
        if any((output / f"{case.id}_{ending}").exists() for ending in ENDINGS) and not probe.overwrite:
            raise MedvitError(
                f"{output} already explains {case.id}. Choose another output_dir, or set overwrite: true."
            )
        curves = {folder.root.name: spectra(probe.network, probe.input)}
        if versus is not None:
            other = _Probe(RunFolder.trained(versus), image, None, settings)
            label = str(versus) if Path(versus).name in curves else Path(versus).name
            curves[label] = spectra(other.network, other.input)
        evidence = grad_cam(probe.network, probe.input, probe.target, bool(probe.plan.regions))
        maps = {"gradcam": (f"Grad-CAM for {name}", evidence)}
        try:
            maps["attention"] = "Attention", attention_map(probe.network, probe.input)
        except MedvitError as error:  # an ablation without attention
            warn(error)
    scan = to_ras(read_image(case))
    for kind, (title, heat) in maps.items():
        restored = probe.restore(heat)
        if not restored.any():
            warn(f"{title} is zero everywhere: nothing in this scan speaks for it.")
        affine = probe.data["geometry"].affine
        write_volume(
            output / f"{case.id}_{kind}.nii.gz",
            from_ras(restored, affine)[0],
            affine,
            scan.oriented,
            probe.data["geometry"].forms,
        )
        view = View(f"{case.id}: {title}", scan.data[0], scan.spacing, heat=restored[0], oriented=scan.oriented)
        save_figure(planes_figure(view, []), output / f"{case.id}_{kind}.png")
    save_figure(spectra_figure(curves), output / f"{case.id}_spectra.png")
    say(f"Wrote the maps for {name} and the spectra of {case.id} to {output}.")
    return output
