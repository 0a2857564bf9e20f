"""Whether probabilities can be taken at their word."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from scipy import optimize, special

from medvit.metrics.classification import claims
from medvit.metrics.intervals import Interval, Z, bootstrap, for_few

LEAST_PROBABILITY = 1e-7  # so that a certain answer has a finite logit


def calibration(truth: np.ndarray, probabilities: np.ndarray, units: Sequence[Hashable]) -> dict[str, Any]:
    """From class indices and (cases, classes). Of two classes only the second counts, as usual."""
    claimed, happened = claims(truth, probabilities)
    two = probabilities.shape[1] == 2
    squares = np.square(probabilities - np.eye(probabilities.shape[1])[truth]).sum(1) / (1 + two)
    brier, (drawn,) = float(squares.mean()), bootstrap(lambda weights: weights @ squares / weights.sum(), units)
    slope, interval = _slope(special.logit(claimed.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)), happened)
    return {
        "brier": brier,
        "brier_interval": for_few(drawn, brier, len(set(units)), (0, 2 - two)),
        "slope": slope,
        "slope_interval": interval,
        "mean_probability": float(claimed.mean()),
        "frequency": float(happened.mean()),
    }


def _slope(logits: np.ndarray, happened: np.ndarray) -> tuple[float | None, Interval]:
    """Cox's, with Wald's interval. It has no finite value where a threshold divides the outcomes without fault."""
    yes, no = logits[happened], logits[~happened]
    if yes.min(initial=np.inf) >= no.max(initial=-np.inf) or no.min() >= yes.max():
        return None, None
    design = np.column_stack([np.ones(len(logits)), (logits - logits.mean()) / logits.std()])

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = design @ line
        return (np.logaddexp(0, fitted) - happened * fitted).sum(), (special.expit(fitted) - happened) @ design

    line = optimize.minimize(loss, np.zeros(2), jac=True).x
    fitted = special.expit(design @ line)
    reach = Z * np.sqrt(np.linalg.pinv(design.T * (fitted * (1 - fitted)) @ design)[1, 1])
    slope, *interval = ((line[1] + np.array([0, -reach, reach])) / logits.std()).tolist()
    return slope, interval
