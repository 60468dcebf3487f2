"""The commands for each participant's scans, and for maps across participants."""

from trialwise.cli.imaging.first_level import EXIT_PARTIAL_FAILURE, first_level, regressors
from trialwise.cli.imaging.second_level import regions, voxelwise

__all__ = ["EXIT_PARTIAL_FAILURE", "first_level", "regions", "regressors", "voxelwise"]
