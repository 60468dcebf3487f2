"""False-positive rates of the imaging defaults, with each of their assumptions false in turn.

Many studies share one image, as separate voxels or spheres with independent noise and amplitudes.
So the first-level rates are conditional on one sample of behaviour, and the group-level rates on
one draw of the covariates per SPHERE_COUNT studies.
"""

import tempfile
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage, signal, special, stats

import trialwise as tw
from trialwise.imaging.second_level.outcome_conjunction import PREDICTION_ERROR, classify_signal

ALPHA = 0.05
TR, TIME_STEP = 2.0, 0.05
GROUP_SIZE = 25
NOISE_SD = 0.5  # percent signal change, as in a region's mean
AMPLITUDE_SD = 0.6  # between participants, relative to the mean amplitude
SPHERE_COUNT, SPHERE_WIDTH = 20, 5
PERMUTATION_COUNT = 100  # the error rate does not depend on it


def run_checks(study_count):
    """Yield (description, study_count, {measure: rate}) for each check."""
    for check in (
        check_bandit_designs,
        check_two_step_design,
        check_slopes,
        check_skewed_errors,
        check_random_fields,
        check_morphometry,
    ):
        with tempfile.TemporaryDirectory() as directory:
            yield from check(Path(directory), study_count)


def save_image(path, values):
    nib.save(nib.Nifti1Image(np.float32(values), np.diag([2.0, 2, 2, 1])), path)
    return path


# First level


def convolve_events(volume_count, onsets, durations, heights=1.0, delay=0.0):
    """The BOLD series of boxcars. One of height 1 that lasts 1 s peaks at about 0.5%."""
    times = np.arange(0, 32, TIME_STEP) - delay
    hrf = stats.gamma.pdf(times, 6) - stats.gamma.pdf(times, 16) / 6
    events = np.array(np.broadcast_arrays(onsets, durations, heights), float)
    onsets, durations, heights = events[:, np.isfinite(events).all(axis=0)]
    changes = np.zeros(round(volume_count * TR / TIME_STEP))
    np.add.at(changes, np.round(onsets / TIME_STEP).astype(int), heights)
    np.add.at(changes, np.round((onsets + durations) / TIME_STEP).astype(int), -heights)
    series = signal.fftconvolve(changes.cumsum(), 0.5 * TIME_STEP * hrf / hrf.max())
    return series[np.round((np.arange(volume_count) + 0.5) * TR / TIME_STEP).astype(int)]


def save_run(directory, stem, timing, responses, amplitudes, rng, motion_scale=1, slow_row=None):
    """Save a run whose image is [response, study]. `slow_row` gets noise that is not AR(1)."""
    volume_count = len(responses[0])
    innovations = rng.standard_normal((*amplitudes.shape, volume_count))
    noise = signal.lfilter([1], [1, -0.3], innovations)
    if slow_row is not None:
        white = rng.standard_normal(innovations.shape[1:])
        noise[slow_row] = 0.7 * white + 0.4 * signal.lfilter([1], [1, -0.85], innovations[slow_row])
    steps = motion_scale * rng.standard_t(3, (volume_count, 6)) * np.repeat([0.01, 0.0002], 3)
    # Artefacts follow the size of each movement, which the six motion regressors cannot fit.
    artefacts = np.abs(steps[:, :3]).sum(axis=1) * rng.normal(2, 2, (*amplitudes.shape, 1))
    percent = amplitudes[..., None] * np.array(responses)[:, None] + NOISE_SD * noise + artefacts
    save_image(directory / f"{stem}_bold.nii", 100 + percent[:, :, None])
    np.savetxt(directory / f"rp_{stem}_bold.txt", steps.cumsum(axis=0))
    timing.round(3).to_csv(directory / f"{stem}_events.tsv", sep="\t", index=False, na_rep="n/a")


def fit_first_level(directory, fits, design, **options):
    scans = sorted(directory.glob("*_bold.nii"))
    output_directory = directory / f"first-{design}"
    return tw.first_level(
        scans, fits, out=output_directory, design=design, tr=TR, smoothing=0, workers=1, **options
    )


def compute_z_scores(first_level, participants, contrast, groups):
    """[response, study], for one group's mean or for two groups' difference."""
    result = tw.voxelwise(
        first_level,
        participants,
        contrast=contrast,
        select={"group": groups},
        formula="group" if len(groups) > 1 else None,
        permutations=20,
        forming_p=1e-12,
        workers=1,
    )
    return result.image("z").get_fdata()[:, :, 0]


def compute_rejection_rates(first_level, participants, contrast, groups):
    """Per response, the two-sided rates of the default claim and of the unadjusted test.

    They differ only for a prediction error, whose claim also needs the outcome-adjusted test.
    """
    z = compute_z_scores(first_level, participants, contrast, groups)
    p = 2 * stats.norm.sf(np.abs(z))
    is_claimed = p <= ALPHA
    if companion := first_level.settings["companion_contrasts"].get(contrast):
        adjusted_z = compute_z_scores(first_level, participants, companion, groups)
        labels = classify_signal(p, 2 * stats.norm.sf(np.abs(adjusted_z)), z * adjusted_z > 0)
        is_claimed = labels == PREDICTION_ERROR
    return np.column_stack([is_claimed.mean(axis=1), (p <= ALPHA).mean(axis=1)])


def label_rates(measure, rates):
    claimed, unadjusted = map(float, rates)
    return {measure: claimed} | ({"unadjusted": unadjusted} if unadjusted != claimed else {})


def draw_response_times(values, mean, rng):
    """Responses are 30% faster per unit of chosen value."""
    values = np.asarray(values)
    return (
        mean * np.exp(-0.35 * (values - np.nanmean(values))) * rng.lognormal(0, 0.25, len(values))
    )


def simulate_bandit_sample(rng):
    groups = np.repeat(["control", "slow", "restless", "low_rate"], GROUP_SIZE)
    ids = pd.Index([f"p{index:03}" for index in range(len(groups))], name="participant")
    logits = np.where(groups == "low_rate", -1.4, -0.2) + rng.normal(0, 0.6, len(ids))
    parameters = pd.DataFrame(
        {"alpha": 1 / (1 + np.exp(-logits)), "beta": rng.lognormal(1.4, 0.3, len(ids))}, ids
    )
    table = tw.simulate("reversal", "rl1", parameters=parameters, seed=1).trials.table
    participants = pd.DataFrame({"group": groups}, ids)
    miss_rate = np.where(participants["group"][table["participant"]] == "restless", 0.15, 0.01)
    table.loc[rng.random(len(table)) < miss_rate, ["choice", "outcome"]] = np.nan
    trials = tw.read_trials(table.drop(columns="scored"), participants)
    return trials, participants, tw.signals(trials, "rl1", parameters)


def compute_bandit_responses(trials, timing, group):
    volume_count = int((timing["onset"].max() + 24) / TR)
    convolve = partial(convolve_events, volume_count)
    rt, feedback = timing["response_time"], timing["outcome_onset"]
    decision = timing["onset"].where(rt.notna())
    is_scored = trials["condition"] != "neutral"
    value, error, outcome = (
        trials[n] * is_scored for n in ("value", "prediction_error", "outcome")
    )
    return {
        "fixed decision": convolve(decision, 0.5, 2),
        "timed decision": convolve(decision, rt),
        "outcome": convolve(feedback, 1.5, 0.5 * outcome),
        "value": convolve(decision, rt, value),
        "late value": convolve(decision, rt, value, delay=1),
        "fixed value": convolve(decision, 0.85, value),
        "error": convolve(feedback, 1.5, 0.5 * error),
        "late error": convolve(feedback, 1.5, 0.5 * error, delay=1 * (group == "slow")),
        "noise": np.zeros(volume_count),
    }


# The description, simulated response, tested signal, and the group compared with the controls.
BANDIT_CHECKS = [
    ("A decision response of fixed duration, as a value effect", "fixed decision", "value", None),
    ("A decision response that lasts the response time, as one", "timed decision", "value", None),
    ("A response to the outcome alone, as a prediction error", "outcome", "error", None),
    ("The same, as a difference between learning rates", "outcome", "error", "low_rate"),
    ("A value response with an HRF 1 s late, as a prediction error", "late value", "error", None),
    ("Autocorrelation beyond AR(1), as a prediction error", "noise", "error", None),
    ("Equal value coding of fixed duration; one group 30% slower", "fixed value", "value", "slow"),
    ("Equal value coding; learning rates 0.45 and 0.2", "value", "value", "low_rate"),
    ("Equal error coding; learning rates 0.45 and 0.2", "error", "error", "low_rate"),
    ("Equal error coding; 15% misses and triple motion in one group", "error", "error", "restless"),
    ("Equal error coding; an HRF 1 s late in one group", "late error", "error", "slow"),
]
BANDIT_CONTRASTS = {
    "glm1": {"value": "value_pooled", "error": "reward"},
    "glm2": {"value": "value_pooled", "error": "reward_pos"},
}


def check_bandit_designs(directory, study_count):
    rng = np.random.default_rng(1)
    trials, participants, truth = simulate_bandit_sample(rng)
    for participant, rows in truth.groupby("participant"):
        group, amplitudes = participants["group"][participant], None
        mean_rt = 0.85 * (1.3 if group == "slow" else 1) * rng.lognormal(0, 0.15)
        for run, run_trials in rows.groupby("session"):
            run_trials = run_trials.reset_index(drop=True)
            rt = draw_response_times(run_trials["value"], mean_rt, rng)
            delays, intervals = rng.uniform(2, 5, (2, len(rt)))
            lengths = np.nan_to_num(rt, nan=2) + delays + 1.5 + intervals
            onsets = 4 + lengths.cumsum() - lengths
            timing = run_trials[["trial"]].assign(
                onset=onsets, duration=2, response_time=rt, outcome_onset=onsets + rt + delays
            )
            responses = compute_bandit_responses(run_trials, timing, group)
            if amplitudes is None:
                amplitudes = rng.normal(1, AMPLITUDE_SD, (len(responses), study_count))
            stem, series = f"sub-{participant}_run-{run}", list(responses.values())
            motion_scale = 3 if group == "restless" else 1
            save_run(directory, stem, timing, series, amplitudes, rng, motion_scale, slow_row=-1)
    yield from check_pooled_fit(directory, trials, participants, list(responses), study_count)
    fits = [
        tw.fit(
            trials.select(condition=condition), "rl1", by="group", method="em", seed=1, workers=1
        )
        for condition in ("reward", "avoidance")
    ]
    for design, contrasts in BANDIT_CONTRASTS.items():
        first_level = fit_first_level(directory, fits, design, trials=trials)
        rates = {}
        for description, response, tested, other in [
            *BANDIT_CHECKS,
            ("A true value effect", "value", "value", None),
            ("A true prediction error", "error", "error", None),
        ]:
            if (tested, other) not in rates:
                groups = ["control", other] if other else ["control"]
                rates[tested, other] = compute_rejection_rates(
                    first_level, participants, contrasts[tested], groups
                )
            rate = rates[tested, other][list(responses).index(response)]
            measure = "power" if description.startswith("A true") else "false positives"
            yield f"{design}: {description}", study_count, label_rates(measure, rate)


def check_pooled_fit(directory, trials, participants, response_names, study_count):
    groups = ["control", "low_rate"]
    trials = trials.select(group=groups)
    fit = tw.fit(trials, "rl1", method="em", seed=1, workers=1)
    # One run each is enough to show the rejection.
    first_level = fit_first_level(directory, fit, "glm1", entities={"run": "1"})
    try:
        rates = compute_rejection_rates(first_level, participants, "value_pooled", groups)
        rate = float(rates[response_names.index("value"), 0])
        measures = {"false positives": rate, "refused": 0.0}
    except tw.DataError:
        measures = {"false positives": 0.0, "refused": 1.0}
    yield (
        "glm1: Equal value coding; unequal learning rates, fitted as one group",
        study_count,
        measures,
    )


def check_two_step_design(directory, study_count):
    rng = np.random.default_rng(2)
    simulated = tw.simulate(tw.TwoStep(trials=100), "hybrid", GROUP_SIZE, seed=1)
    truth = tw.signals(simulated.trials, "hybrid", simulated.parameters)
    for participant, trials in truth.groupby("participant"):
        rt1 = draw_response_times(trials["value1"], 0.7, rng)
        rt2 = draw_response_times(trials["value1"] + trials["prediction_error1"], 0.8, rng)
        first_delay, second_delay, intervals = rng.uniform(1.5, 3.5, (3, len(trials)))
        lengths = rt1 + first_delay + rt2 + second_delay + 1 + intervals
        stage1 = 4 + lengths.cumsum() - lengths
        stage2 = stage1 + rt1 + first_delay
        feedback = stage2 + rt2 + second_delay
        timing = trials[["trial"]].assign(
            onset=stage1, duration=2, rt1=rt1, stage2_onset=stage2, rt2=rt2, outcome_onset=feedback
        )
        convolve = partial(convolve_events, int((stage1.max() + 30) / TR))
        responses = [
            convolve(stage1, 0.5, 2),
            convolve(stage2, 0.5, 2),
            convolve(feedback, 1, 0.75 * trials["reward"]),
            convolve(feedback, 1, 0.75 * trials["prediction_error2"]),
            convolve(stage2, rt2, 1.5 * trials["value2"]),
            convolve(stage2, rt2, 1.5 * trials["prediction_error1"]),
        ]
        amplitudes = rng.normal(1, AMPLITUDE_SD, (len(responses), study_count))
        save_run(directory, f"sub-{participant}", timing, responses, amplitudes, rng)
    fit = tw.fit(simulated.trials, "hybrid", method="map", starts=2, seed=1, workers=1)
    first_level = fit_first_level(directory, fit, "two-step")
    participants = pd.DataFrame({"group": "control"}, simulated.parameters.index)
    checks = [
        (
            "A first-stage response of fixed duration, as a value effect",
            "value1",
            "false positives",
        ),
        ("A second-stage response of fixed duration, as an error", "pe1", "false positives"),
        ("A response to the outcome alone, as a prediction error", "pe2", "false positives"),
        ("A true prediction error", "pe2", "power"),
        ("A response to second-stage value alone, as an error", "pe1", "false positives"),
        ("A true first-stage prediction error", "pe1", "power"),
    ]
    for index, (description, contrast, measure) in enumerate(checks):
        rate = compute_rejection_rates(first_level, participants, contrast, ["control"])[index]
        yield f"two-step: {description}", study_count, label_rates(measure, rate)


# Group level


def draw_noise_maps(participant_count, rng):
    shape = (participant_count, SPHERE_COUNT * SPHERE_WIDTH, SPHERE_WIDTH, SPHERE_WIDTH)
    return rng.standard_normal(shape, np.float32)


def create_spheres():
    centre = SPHERE_WIDTH - 1  # in mm
    return {
        f"study {index}": (centre + 2 * SPHERE_WIDTH * index, centre, centre, centre)
        for index in range(SPHERE_COUNT)
    }


def draw_homoscedastic_slope(rng):
    return rng.normal(size=40), np.ones(40)


def draw_heteroscedastic_slope(rng):
    scores = rng.gamma(2, 1, 40)
    return scores, 1 + scores / 2


def draw_outlying_participant(rng):
    return np.append(rng.normal(size=39), 4), np.append(np.ones(39), 3)


def check_slopes(directory, study_count):
    checks = {
        "A slope, with equal variances": draw_homoscedastic_slope,
        "A slope on a skewed score, with an SD that rises with it": draw_heteroscedastic_slope,
        "A slope, with one participant 4 SDs out who has triple the SD": draw_outlying_participant,
    }
    spheres = create_spheres()
    for description, draw_design in checks.items():
        rng, p_values = np.random.default_rng(3), {"regions": [], "peaks": []}
        for seed in range(-(-study_count // SPHERE_COUNT)):
            scores, sds = draw_design(rng)
            maps = draw_noise_maps(len(scores), rng) * sds[:, None, None, None]
            images = save_image(directory / "maps.nii", np.moveaxis(maps, 0, -1))
            table = pd.DataFrame({"score": scores})
            p_values["regions"] += [
                *tw.regions(images, table, formula="score", areas=spheres).tests["p"]
            ]
            small_volumes = tw.voxelwise(
                images,
                table,
                formula="score",
                small_volumes=spheres,
                permutations=PERMUTATION_COUNT,
                seed=seed,
                workers=1,
            ).small_volumes
            p_values["peaks"] += [*small_volumes.groupby("volume")["peak_p_fwe"].min()]
        yield (
            description,
            study_count,
            {
                f"false positives in {name}": float(np.mean(np.array(p[:study_count]) <= ALPHA))
                for name, p in p_values.items()
            },
        )


def check_skewed_errors(directory, study_count):
    """A one-sample test of 30 maps with a mean of 0. Negative skew inflates the positive tail."""
    spheres = create_spheres()
    for skewness in (0, -0.5, -1):
        rng, p_values = np.random.default_rng(5), {"regions": [], "peaks": []}
        for seed in range(-(-study_count // SPHERE_COUNT)):
            shape = (SPHERE_COUNT * SPHERE_WIDTH, SPHERE_WIDTH, SPHERE_WIDTH, 30)
            maps = stats.pearson3.rvs(skewness, size=shape, random_state=rng)
            images = save_image(directory / "maps.nii", maps)
            # A region of one voxel keeps the skewness, which a mean over voxels would reduce.
            voxels = {name: (*sphere[:3], 1) for name, sphere in spheres.items()}
            p_values["regions"] += [*tw.regions(images, areas=voxels).means["p"]]
            small_volumes = tw.voxelwise(
                images, small_volumes=spheres, permutations=PERMUTATION_COUNT, seed=seed, workers=1
            ).small_volumes
            p_values["peaks"] += [*small_volumes.groupby("volume")["peak_p_fwe"].min()]
        yield (
            f"A mean, with errors of skewness {skewness}",
            study_count,
            {
                f"false positives in {name}": float(np.mean(np.array(p[:study_count]) <= ALPHA))
                for name, p in p_values.items()
            },
        )


def check_random_fields(directory, study_count):
    """A one-sample test of 20 maps of 20^3 voxels, with the default correction and with rft."""

    def draw_smooth_noise(rng, fwhm):
        sigma = fwhm / np.sqrt(8 * np.log(2))
        noise = rng.standard_normal((20, 20, 20, 20), np.float32)
        maps = ndimage.gaussian_filter(noise, sigma, mode="wrap", axes=(0, 1, 2))
        return maps / maps.std()

    checks = {
        "Gaussian autocorrelation": lambda rng: draw_smooth_noise(rng, 3),
        "long-tailed autocorrelation": lambda rng: (
            draw_smooth_noise(rng, 2.5) + draw_smooth_noise(rng, 7)
        ),
        "smooth errors of skewness -1": lambda rng: stats.pearson3.ppf(
            np.linspace(0, 1, 4002)[1:-1], -1
        )[(3999.999 * special.ndtr(draw_smooth_noise(rng, 3))).astype(int).clip(0, 3999)],
    }
    for description, draw_maps in checks.items():
        rng, detections = np.random.default_rng(6), []
        for seed in range(study_count):
            images, row = save_image(directory / "maps.nii", draw_maps(rng)), {}
            for correction in ("permutation", "rft"):
                clusters = tw.voxelwise(
                    images,
                    correction=correction,
                    permutations=PERMUTATION_COUNT,
                    seed=seed,
                    workers=1,
                ).clusters
                for unit, column in (("clusters", "p_fwe"), ("peaks", "peak_p_fwe")):
                    row[f"{unit} by {correction}"] = (clusters[column] <= ALPHA).any()
            detections.append(row)
        yield f"A mean, with {description}", study_count, pd.DataFrame(detections).mean().to_dict()


def save_morphometry(directory, participants, grey_matter, rng):
    """As `tw.morphometry` saves it. A sphere's residual SD is 7% of the mean grey matter."""
    noise = 0.07 * rng.standard_normal((len(grey_matter), SPHERE_COUNT))
    values = 0.5 * np.repeat(grey_matter[:, None] + noise, SPHERE_WIDTH, axis=1)
    maps = values[..., None, None] + 1e-3 * draw_noise_maps(len(values), rng)
    files = [f"{participant}.nii" for participant in participants["participant"]]
    for name, volume in zip(files, maps, strict=True):
        save_image(directory / name, volume)
    save_image(directory / "grey_mask.nii.gz", np.ones(maps.shape[1:]))
    volumes = participants[["participant", "intracranial_ml"]].assign(image=files, smoothed=files)
    volumes.to_csv(directory / "volumes.csv", index=False)
    (directory / "quality.csv").write_text(f"image,error\n{files[0]},\n")
    (directory / "morphometry.json").write_text('{"trialwise_format": 1}')


def draw_demographics(rng):
    """30 controls and 30 patients, who are older, more varied in age, and more often female."""
    is_patient = np.repeat([False, True], 30)
    sex = 1 + (rng.random(60) < np.where(is_patient, 0.75, 0.35))
    return pd.DataFrame(
        {
            "participant": [f"p{index:02}" for index in range(60)],
            "group": np.where(is_patient, "patient", "control"),
            "age": np.where(is_patient, rng.uniform(20, 80, 60), rng.uniform(30, 55, 60)).round(),
            "sex": sex,
            "intracranial_ml": rng.normal(1700, 110, 60) - 130 * sex - 100 * is_patient,
        }
    )


def check_morphometry(directory, study_count):
    def compute_linear_volume(table):
        return table["intracranial_ml"] / 1450 - 0.005 * (table["age"] - 45) + 0.06 * table["sex"]

    def replace_first(column, code):
        return lambda table: table.assign(**{column: table[column].mask(table.index == 0, code)})

    checks = {
        "linear in head size, age and sex": (compute_linear_volume, None),
        "a power 0.7 of head size": (lambda table: (table["intracranial_ml"] / 1450) ** 0.7, None),
        "a decline that accelerates with age": (
            lambda table: compute_linear_volume(table) - 2e-4 * (table["age"] - 45) ** 2,
            None,
        ),
        "age in a column Age_at_MRI": (
            compute_linear_volume,
            lambda table: table.rename(columns={"age": "Age_at_MRI"}),
        ),
        "sex in a column is_female": (
            compute_linear_volume,
            lambda table: table.assign(is_female=table["sex"] - 1).drop(columns="sex"),
        ),
        "one sex coded -999": (compute_linear_volume, replace_first("sex", -999)),
        "one age coded -999": (compute_linear_volume, replace_first("age", -999)),
        "one age coded -1": (compute_linear_volume, replace_first("age", -1)),
        "intracranial volume measured with an error of 2%": (compute_linear_volume, None, 0.02),
        "intracranial volume measured with an error of 5%": (compute_linear_volume, None, 0.05),
    }
    spheres = create_spheres()
    for description, (compute_volume, edit_table, *error_sd) in checks.items():
        rng, p_values = np.random.default_rng(4), []
        for _ in range(-(-study_count // SPHERE_COUNT)):
            table = draw_demographics(rng)
            grey_matter = compute_volume(table).to_numpy()
            if error_sd:
                table["intracranial_ml"] *= rng.normal(1, error_sd, len(table))
            save_morphometry(directory, table, grey_matter, rng)
            table = edit_table(table) if edit_table else table
            try:
                p_values += [*tw.regions(directory, table, areas=spheres).tests["p"]]
            except tw.DataError:
                p_values += [np.nan] * SPHERE_COUNT
        p_values = np.array(p_values[:study_count])
        rates = {"false positives": p_values <= ALPHA, "refused": np.isnan(p_values)}
        yield (
            f"Grey matter by group: {description}",
            study_count,
            {name: float(np.mean(flags)) for name, flags in rates.items()},
        )
