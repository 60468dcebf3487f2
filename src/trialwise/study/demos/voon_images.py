"""Small grey-matter maps in which the regions of the study file carry their true effects."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

from trialwise.imaging.files import write_image
from trialwise.imaging.listed_maps import GREY_MASK, MEAN_GREY, MORPHOMETRY
from trialwise.imaging.smoothing import resample_volume, smooth_volume
from trialwise.imaging.template import create_mni_grid, load_mni_template
from trialwise.storage.results import FORMAT_VERSION
from trialwise.storage.writers import save_results
from trialwise.study.demos.effect_locations import make_sphere_mask
from trialwise.study.schema import StudyFile

_VOXEL_MM, _FWHM, _NOISE_SD = 5, 10, 0.035


def write_images(
    study: StudyFile,
    tables: dict[str, pd.DataFrame],
    data_directory: Path,
    rng: np.random.Generator,
) -> None:
    """Write the maps in the output format of `trialwise morphometry`."""
    settings, grid = study.morphometry, create_mni_grid(_VOXEL_MM)
    assert settings is not None
    participants = tables["participants"].merge(tables["truth"]).query("scanned == 'yes'")
    intracranial_ml = (
        rng.normal(1450, 110, len(participants))
        + 130 * (participants["gender"] == "male").to_numpy()
    )
    grey = smooth_volume(
        resample_volume(load_mni_template().grey, load_mni_template().grid, grid), grid, _FWHM
    )
    noise = np.array(
        [
            smooth_volume(white_noise, grid, _FWHM)
            for white_noise in rng.standard_normal((len(intracranial_ml), *grid.shape), np.float32)
        ]
    )
    maps = np.multiply.outer(intracranial_ml / 1500, 0.7 * grey) + _NOISE_SD * noise / noise.std()

    by_w, by_group = settings.tests
    assert isinstance(by_w.regions, dict)
    w, has_bed = logit(participants["w"].to_numpy()), (participants["group"] == "BED").to_numpy()
    w_difference = w[has_bed].mean() - w[participants["group"] == "Obese"].mean()
    for name, region in by_w.regions.items():
        mask = make_sphere_mask(grid, region, settings.radius) & (grey > 0.15)
        slope, difference = (
            np.asarray(test.truth.get(name, 0), float) for test in (by_w, by_group)
        )
        # Add directly the part of the group difference that w does not explain.
        effect_ml = slope * (w - w.mean()) + (difference - slope * w_difference) * has_bed * (
            name in by_group.truth
        )
        maps += np.multiply.outer(effect_ml, mask / (mask.sum() * grid.voxel_mm3 / 1000))
    maps = (maps.clip(1e-3) * (grey > 0.01)).astype(np.float32)

    files = [f"{participant}_smoothed_grey.nii.gz" for participant in participants["participant"]]
    image_table = pd.DataFrame({"image": participants["participant"] + "_T1.nii"})
    volumes = image_table.assign(
        participant=participants["participant"], intracranial_ml=intracranial_ml, smoothed=files
    )
    volumes_by_name = {
        **dict(zip(files, maps, strict=True)),
        MEAN_GREY: maps.mean(axis=0),
        GREY_MASK: grey > 0.15,
    }
    save_results(
        data_directory / "grey-matter",
        {"volumes": volumes, "quality": image_table.assign(error=None)},
        {},
        {MORPHOMETRY: {"trialwise_format": FORMAT_VERSION, "smoothing": _FWHM}},
        {name: partial(write_image, grid, volume) for name, volume in volumes_by_name.items()},
    )
