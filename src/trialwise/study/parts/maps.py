"""Report sentences and tables for voxelwise and ROI results."""

from pathlib import Path

import pandas as pd

from trialwise.imaging.second_level.outcome_conjunction import PREDICTION_ERROR
from trialwise.imaging.second_level.regions import Regions
from trialwise.imaging.second_level.voxelwise_results import Voxelwise
from trialwise.report.formatting import (
    ALPHA,
    format_count,
    format_number,
    format_p_value,
    join_words,
)
from trialwise.report.section import Section
from trialwise.study.parts.sentences import Row, format_min_p, format_statistics
from trialwise.study.schema import MapTest

_MAX_CLUSTERS = 20


def _format_peak(row: Row) -> str:
    label = next((row[key] for key in row if str(key).endswith("label")), "unlabelled")
    coordinates = ", ".join(f"{row[axis]:.0f}".replace("-", "\N{MINUS SIGN}") for axis in "xyz")
    return f"({coordinates})" + f" in {label}" * (label != "unlabelled")


def _describe_signal(rows: pd.DataFrame) -> str:
    """The sentences that say which significant `rows` are specific to the prediction error."""
    if "signal" not in rows or rows.empty:
        return ""
    total, specific = len(rows), int((rows["signal"] == PREDICTION_ERROR).sum())

    def format_subset(size: int) -> str:
        return "it" if total == 1 else "each" if size == total else f"{size} of them"

    text = ""
    if specific:
        text += (
            f" Adjusted for the outcome, {format_subset(specific)} passed too, which indicates "
            "prediction-error coding."
        )
    if specific < total:
        failed = f"{format_subset(total - specific)} did not pass"
        if total > 1 and not specific:
            failed = "none passed"
        text += (
            f" Adjusted for the outcome, {failed}: the response there may be to the outcome or "
            "to the prediction error, and the data do not tell them apart."
        )
    return text


def add_map(result: Voxelwise, directory: Path, stem: str, subject: str, section: Section) -> None:
    """`subject` completes "A map of ..."."""
    clusters, settings = result.clusters, result.settings
    significant = clusters[clusters["p_fwe"] <= ALPHA]
    if len(significant):
        largest = max(significant.to_dict("records"), key=lambda row: row["voxels"])
        contrast = f" for {largest['contrast']}" * (len(settings["contrasts"]) > 1)
        text = (
            f"{format_count(len(significant), 'cluster')} passed whole-brain correction. "
            f"{'The largest' if len(significant) > 1 else 'It'} has "
            f"{format_count(largest['voxels'], 'voxel')}, and peaks{contrast} at "
            f"{_format_peak(largest)} (t = {format_number(largest['peak_t'])}, "
            f"{format_p_value(largest['p_fwe'], 'corrected p')})"
        )
    else:
        min_p = f" ({format_p_value(clusters['p_fwe'].min(), 'least corrected p')})" * bool(
            len(clusters)
        )
        text = f"no cluster passed whole-brain correction{min_p}"
    section.findings.append(
        f"For {subject}, in {settings['people']} people, {text}.{_describe_signal(significant)}"
    )
    section.cautions += [text for text in result.notices if "there is no image" not in text]
    result.save(directory / stem, plot=False)
    displayed = [
        "contrast", "voxels", "p_fwe", "x", "y", "z", "peak_t", "peak_z", "peak_p_fwe",
        *clusters.filter(regex="label$|^signal$").columns,
    ]  # fmt: skip
    if len(significant):
        caption = f"The clusters that pass correction for {subject}, in MNI millimetres."
        section.add_table(
            f"{stem}-clusters", caption, clusters, significant.head(_MAX_CLUSTERS).filter(displayed)
        )
    else:
        section.add_file(f"{stem}-clusters", clusters)
    if len(small_volumes := result.small_volumes):
        peaks = small_volumes.sort_values("peak_p_fwe").drop_duplicates("volume")
        significant_peaks = peaks[peaks["peak_p_fwe"] <= ALPHA]
        peak_list = join_words(
            f"{volume} (t = {format_number(t)}, {format_p_value(p)})"
            for volume, t, p in significant_peaks[["volume", "peak_t", "peak_p_fwe"]].to_numpy()
        )
        section.findings.append(
            f"For {subject}, of {format_count(len(peaks), 'small volume')}, each corrected "
            f"alone, a peak passed in {peak_list or 'none'}.{_describe_signal(significant_peaks)}"
        )
        caption = f"The small volumes for {subject}, each with its own correction."
        section.add_table(f"{stem}-small-volumes", caption, small_volumes, ["volume", *displayed])
    method = "random field theory"
    if settings["correction"] == "permutation":
        method = (
            f"{settings['permutations']:,} permutations or sign flips {section.cite('winkler')}"
        )
    section.methods.append(
        f"Clusters were formed at a one-sided p < {settings['forming_p']:g}, and each map's "
        f"family-wise error (FWE) was held at 5% by {method}. There was no correction for the "
        "number of maps."
    )
    if settings.get("skewness"):
        section.methods.append(
            "Where a map's residuals were skewed, the p values of means were adjusted for it by "
            "Hall's transformation."
        )
    if "signal" in clusters:
        section.methods.append(
            "An effect was attributed to the prediction error only if it also passed the same "
            "test, with the same sign, in a second model that adjusted for the outcome."
        )
    if settings["variances"] > 1:
        section.methods.append("In maps, each group had its own variance.")


def add_regions(result: Regions, test: MapTest, stem: str, subject: str, section: Section) -> None:
    section.cautions += [text for text in result.notices if "there is no image" not in text]
    is_grey, means, tests = result.settings["grey_matter"], result.means, result.tests
    if "difference" in tests:
        contrast = tests["group"] + " - " + tests["versus"]
        tests = tests.assign(contrast=contrast).rename(columns={"difference": "estimate"})
    if test.truth:
        means, tests = (
            t.assign(truth=[_get_true_value(test, r) for r in t.to_dict("records")])
            for t in (means, tests)
        )
    draw = result.get_figure_factories()
    unit = "Grey matter in ml" if is_grey else "Effects in percent of the mean signal"
    section.add_figure(
        f"{stem}-regions", f"{unit}, by region, for {subject}. A dot is a person.", draw["regions"]
    )
    section.add_file(f"{stem}-people", result.values)
    if is_grey:
        section.add_file(f"{stem}-means", means)
    else:
        displayed = [
            "scale",
            "region",
            "group",
            "n",
            "mean",
            "ci_low",
            "ci_high",
            "truth",
            "signal",
        ]
        section.add_table(
            f"{stem}-means",
            f"{unit} for {subject}.",
            means,
            _select_native(means).filter(displayed[1:]),
        )
    if len(tests):
        displayed = [
            "scale",
            "region",
            "contrast",
            "estimate",
            "ci_low",
            "ci_high",
            "truth",
            "t",
            "df",
        ]
        caption = (
            f"Tests in regions for {subject}. Bonferroni's correction covers a region's own "
            "tests, or all the regions'."
        )
        displayed += ["p", *["p_in_region"] * (tests["contrast"].nunique() > 1), "p_corrected"]
        displayed += ["signal"] * ("signal" in tests)
        section.add_table(f"{stem}-tests", caption, tests, displayed)
        _add_region_findings(tests, subject, section)
    if len(subgroups := result.subgroups):
        name = result.settings["subgroup"]
        section.add_figure(
            f"{stem}-subgroups", f"{unit} for {subject}, by {name}.", draw["subgroups"]
        )
        displayed = [
            "scale",
            "region",
            "within",
            "group",
            "versus",
            "difference",
            "ci_low",
            "ci_high",
        ]
        caption = f"Welch's tests by {name}, for {subject}."
        section.add_table(
            f"{stem}-subgroups",
            caption,
            subgroups,
            [*displayed, "p", "p_corrected", *["signal"] * ("signal" in subgroups)],
        )
        pair = f"{name} " + subgroups["group"] + " - " + subgroups["versus"]
        subgroup_tests = subgroups.assign(
            contrast=pair + " in " + subgroups["within"], estimate=subgroups["difference"]
        )
        _add_region_findings(subgroup_tests, f"{subject}, by {name}", section)


def _select_native(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["scale"] == "native"] if "scale" in table else table


def _get_true_value(test: MapTest, row: Row) -> float:
    """In `test.truth`, a number is the tested effect; a table holds each group's mean."""
    truth = test.truth.get(row["region"].removesuffix(" (left)").removesuffix(" (right)"))
    if truth is None or row.get("scale") == "z":
        return float("nan")
    if not isinstance(truth, dict):
        return truth if "contrast" in row or "group" not in row else float("nan")
    value, reference_value = (
        truth.get(row.get(key, ""), float("nan")) for key in ("group", "versus")
    )
    return value - reference_value if "contrast" in row else value


def _add_region_findings(tests: pd.DataFrame, subject: str, section: Section) -> None:
    native = _select_native(tests)
    is_significant = native["p_corrected"] < ALPHA
    for row in native[is_significant].to_dict("records"):
        section.findings.append(
            f"For {subject}, the effect {row['contrast']} was "
            f"{'positive' if row['estimate'] > 0 else 'negative'} in the region {row['region']} "
            f"{format_statistics(row, 'estimate', '')}.{_describe_signal(pd.DataFrame([row]))}"
        )
    if len(remaining := native[~is_significant]):
        tested = "other " * bool(is_significant.any()) + format_count(len(remaining), "test")
        section.findings.append(
            f"For {subject}, none of the {tested} in regions was clear ({format_min_p(remaining)})."
        )
    if len(native) < len(tests):
        significance = (tests["p_corrected"] < ALPHA).groupby([tests["region"], tests["contrast"]])
        if changed := join_words(
            f"{c} in {r}" for (r, c), flags in significance if flags.nunique() > 1
        ):
            section.cautions.append(
                f"For {subject}, native and z-normalised modulators disagree on {changed}."
            )
