"""Brain images: model-based fMRI, and the voxelwise statistics that morphometry shares."""

from trialwise.core.errors import require_extra

require_extra("imaging", "Imaging", ["nibabel", "nilearn", "isal"])
