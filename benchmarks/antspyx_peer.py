"""The antspyx baselines that raw_scans.py times. They run in the preprocessing environment."""

import json
import sys
from pathlib import Path

import ants
import numpy as np


def normalise_t1(directory):
    """With ANTs' defaults, to the same template at the same 2 mm."""
    names = ("template", "gm_template", "wm_template")
    templates = [ants.image_read(str(directory / f"{name}.nii")) for name in names]
    t1 = ants.n4_bias_field_correction(ants.image_read(str(directory / "t1.nii.gz")))
    return templates, t1, ants.registration(templates[0], t1, "SyN")


def run_baseline_morphometry(directory):
    (template, grey, white), t1, registration = normalise_t1(directory)
    brain, grey, white = (
        ants.apply_transforms(t1, image, registration["invtransforms"], whichtoinvert=[True, False])
        for image in (ants.threshold_image(template, 0.15, 2), grey, white)
    )
    csf = brain.new_image_like((brain - grey - white).numpy().clip(0))
    tissues = ants.atropos(
        t1, ants.threshold_image(brain, 0.5, 2), [csf, grey, white], "[0.1,1x1x1]"
    )
    warped = ants.apply_transforms(
        template, tissues["probabilityimages"][1], registration["fwdtransforms"]
    )
    jacobian = ants.create_jacobian_determinant_image(template, registration["fwdtransforms"][0])
    ants.smooth_image(warped * jacobian, 8, FWHM=True).to_file(str(directory / "plain.nii.gz"))


def run_baseline_preprocessing(directory):
    (template, *_), t1, registration = normalise_t1(directory)
    run = ants.image_read(str(directory / "bold.nii.gz"))
    values = run.numpy()
    sidecar = json.loads((directory / "bold.json").read_text())
    tr = sidecar["RepetitionTime"]
    for k, seconds in enumerate(sidecar["SliceTiming"]):  # antspyx has no slice timing
        spectrum = np.fft.rfft(values[:, :, k])
        spectrum *= np.exp(2j * np.pi * np.fft.rfftfreq(run.shape[3], tr) * (tr / 2 - seconds))
        values[:, :, k] = np.fft.irfft(spectrum, run.shape[3])
    run = run.new_image_like(values)
    first_volume = ants.slice_image(run, 3, 0)
    realigned = ants.motion_correction(run, first_volume)["motion_corrected"]
    transforms = (
        registration["fwdtransforms"]
        + ants.registration(t1, first_volume, "Rigid")["fwdtransforms"]
    )
    normalised = ants.apply_transforms(
        ants.resample_image(template, (3, 3, 3)), realigned, transforms, imagetype=3
    )
    smoothed = [
        ants.smooth_image(volume, 8, FWHM=True) for volume in ants.ndimage_to_list(normalised)
    ]
    ants.list_to_ndimage(normalised, smoothed).to_file(str(directory / "plain.nii.gz"))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
