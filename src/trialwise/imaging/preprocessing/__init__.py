"""Preprocessing of raw scans into MNI space. niimath and ANTs register and segment them."""

from trialwise.core.errors import require_extra

require_extra("preprocessing", "Preprocessing", ["uv"])
