"""Masks of the true effects in the demos' images."""

from typing import Any

import numpy as np

from trialwise.core.arrays import Bools
from trialwise.imaging.grid import Grid
from trialwise.imaging.roi import RoiMaskBuilder


def make_sphere_mask(grid: Grid, region: Any, radius: float) -> Bools:
    return RoiMaskBuilder(grid, np.ones(grid.shape, bool), (), radius).build_masks({"": region})[""]
