"""The parts of NRRD that ITK leaves out or gets wrong: units, time axes, and spaces that are not a patient's."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from medvit.errors import MedvitError
from medvit.io.geometry import check_shape
from medvit.io.itk import header_text, read_unconverted
from medvit.io.voxels import Volume

_MM_PER_UNIT = {
    **dict.fromkeys(("", "mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("um", "\u00b5m", "\u03bcm", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("in", "inch", "inches"), 25.4),
}
_TO_RAS = {"ras": (1, 1, 1), "las": (-1, 1, 1), "lps": (-1, -1, 1)}


def read_nrrd(path: Path, dtype: type | None) -> Volume:
    lines = re.findall(r"^([A-Za-z ]+): +(.*?)\s*$", header_text(path), re.M)
    fields = {key.lower().replace(" ", ""): value for key, value in lines}
    space = fields.get("space", "").lower()
    letters = "".join(word[0] for word in re.findall(r"\w+", space)) if len(space) > 4 else space
    timed = letters.endswith("t") or ("spacedirections" in fields and "time" in fields.get("kinds", "").lower())
    # ITK takes any space that is not a patient's for LPS.
    to_ras = _TO_RAS.get(letters[:3], _TO_RAS["lps"])
    volume = _read_with_time(path, dtype, to_ras) if timed else read_unconverted(path, dtype)
    affine, warnings = volume.affine.copy(), []
    # `space units` are those of the world's axes. Without a space, `units` are those of the array's.
    units = re.findall(r'"([^"]*)"|(\S+)', fields.get("spaceunits") or fields.get("units", ""))
    names = ["".join(unit).strip() for unit in units]
    if "spaceunits" not in fields:
        names = [] if "spacedirections" in fields else [name for name in names if name or len(names) == 3]
    for axis, name in enumerate(names[:3]):
        mm = _MM_PER_UNIT.get(name.lower(), _MM_PER_UNIT.get(name.lower()[:-1]) if name[3:].endswith("s") else None)
        if mm is None:
            warnings.append(f"{path} has the unknown space unit {name!r}; it is taken for millimetres.")
        affine[axis] *= mm or 1.0
    if space and letters[:3] not in _TO_RAS:
        warnings.append(f"{path} is in the space {space}, which does not say where left is; it is taken for LPS.")
    return replace(volume, affine=affine, warnings=tuple(dict.fromkeys(warnings)))


def _read_with_time(path: Path, dtype: type | None, to_ras: tuple[int, int, int]) -> Volume:
    """Time points become channels."""
    import nrrd

    header = nrrd.read_header(str(path))
    directions = np.nan_to_num(np.array(header["space directions"], float))[:, :3]
    spatial = np.flatnonzero(directions.any(1)).tolist()
    if len(spatial) != 3:
        raise MedvitError(f"{path} has {len(spatial)} axes in space. Save it as a 3D volume.")
    order = [*spatial, *(axis for axis in range(len(directions)) if axis not in spatial)]
    shape = check_shape(path, header["sizes"][order])
    data = np.moveaxis(nrrd.read(str(path))[0].transpose(order).reshape(shape), -1, 0)
    affine = np.eye(4)
    affine[:3] = np.c_[directions[spatial].T, header.get("space origin", np.zeros(3))[:3]] * np.c_[list(to_ras)]
    return Volume(data.astype(dtype or data.dtype.newbyteorder("=")), affine)
