"""Imaging parsers: invariance to storage format, and clear errors for corrupt input."""

from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import brains
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import trialwise as tw
from trialwise.imaging.atlases import read_atlas
from trialwise.imaging.bids_entities import RunName, create_run_stems, infer_participant_ids
from trialwise.imaging.files import ImageFile
from trialwise.imaging.first_level.confounds import read_motion
from trialwise.imaging.first_level.contrasts import read_contrasts
from trialwise.imaging.grid import Grid
from trialwise.imaging.preprocessing.acquisition import read_acquisition
from trialwise.imaging.roi import RoiMaskBuilder
from trialwise.imaging.scans import find_scans

VALUES = np.random.default_rng(0).uniform(-50, 900, (3, 4, 5, 12))
EDGE_CASE_TOKENS = [
    "",
    " ",
    "\n",
    "\r",
    "\t",
    ",",
    ";",
    '"',
    "#",
    "n/a",
    "-1",
    "0",
    "1",
    "1.5",
    "1e999",
    "1e99",
    "é",
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def generate_text(*tokens):
    return st.lists(st.sampled_from([*tokens, *EDGE_CASE_TOKENS]), max_size=10).map("".join)


@st.composite
def corrupt_text(draw, text):
    """Replace one to three substrings of `text`, possibly truncating it."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        stop = start + draw(st.sampled_from([0, 1, 2, 8, len(text)]))
        text = text[:start] + draw(st.sampled_from(EDGE_CASE_TOKENS)) + text[stop:]
    return text


@given(
    kind=st.sampled_from([nib.Nifti1Image, nib.Nifti2Image, nib.Nifti1Pair, nib.Nifti2Pair]),
    dtype=st.sampled_from(["u1", "i2", "u2", "i4", "f4", "f8"]),
    byte_order=st.sampled_from("<>"),
    compression_suffix=st.sampled_from(["", ".gz"]),
    axes=st.permutations(range(3)),
    flips=st.tuples(*[st.sampled_from([1, -1])] * 3),
    xform=st.sampled_from(["sform", "qform", "a stale qform"]),
    trailing_shape=st.sampled_from([(), (1,), (1, 1)]),
)
def test_image_values_are_independent_of_storage_format(
    directory, kind, dtype, byte_order, compression_suffix, axes, flips, xform, trailing_shape
):
    values = VALUES[..., 0]
    reoriented = nib.Nifti1Image(values, brains.AFFINE).as_reoriented(
        np.column_stack([axes, flips])
    )
    header = kind.header_class(endianness=byte_order)
    header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"shifts the data offset"))
    image = kind(
        reoriented.get_fdata().reshape(reoriented.shape + trailing_shape), None, header, dtype=dtype
    )
    image.set_qform(reoriented.affine if xform == "qform" else np.eye(4), int(xform != "sform"))
    image.set_sform(np.eye(4) if xform == "qform" else reoriented.affine, int(xform != "qform"))
    path = directory / f"a{kind.valid_exts[0]}{compression_suffix}"
    image.to_filename(path)
    file = ImageFile.open(path)
    actual = file.grid.reorient(file.read_volume(), Grid(values.shape, brains.AFFINE), ("", ""))
    assert_allclose(actual, values, atol=2 if dtype == "u1" else 0.02)


def test_units_of_a_header(directory):
    def round_trip_tr(affine, tr, *units):
        image = nib.Nifti1Image(VALUES, affine)
        image.header["pixdim"][4] = tr
        image.header.set_xyzt_units(*units)
        image.to_filename(directory / "units.nii")
        return find_scans(directory / "units.nii", {})[0].get_repetition_time(None)

    assert (
        round_trip_tr(brains.AFFINE, 1500, "mm", "msec") == round_trip_tr(brains.AFFINE, 1.5) == 1.5
    )
    for unit, size in (("meter", 0.003), ("micron", 3000)):
        with pytest.raises(tw.DataError, match="in millimetres"):
            round_trip_tr(np.diag([size, size, size, 1]), 2, unit, "sec")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning:nibabel")
@pytest.mark.parametrize("byte", [0, 127, 255])
def test_corrupt_header_is_read_or_rejected(directory, byte, caplog):
    content = brains.save_image(directory / "header.nii", VALUES, tr=2).read_bytes()
    outcomes = set()
    for offset in [*range(38, 124), *range(252, 328)]:  # dimension, unit and xform fields
        (directory / "header.nii").write_bytes(
            content[:offset] + bytes([byte]) + content[offset + 1 :]
        )
        try:
            (scan,) = find_scans(directory / "header.nii", {})
            read_acquisition(scan, None, "ascending")
            first, *_ = scan.file.read_volumes()
            assert scan.file.grid.to_canonical().create_image(first).shape == first.shape
            outcomes.add("read")
        except tw.TrialwiseError:
            outcomes.add("rejected")
    assert outcomes == {"read", "rejected"}
    assert not caplog.records


LABELS = st.text("aZ019é_.+ ", min_size=1, max_size=5)


@given(st.builds(RunName, LABELS, *[LABELS | st.just("")] * 3))
def test_run_name_round_trips_through_its_file_name(name):
    actual = RunName.from_path(Path("/", f"{create_run_stems([name])[0]}_bold.nii.gz"))
    assert actual.is_compatible_with(name)
    assert list(map(bool, actual)) == list(map(bool, name))


@given(
    st.lists(generate_text("sub-", "ses-", "run-", "_", ".", "a", "01"), min_size=1, max_size=3),
    generate_text("a"),
)
def test_inferred_participant_is_a_listed_id_or_none(names, other):
    ids = ["01", "a", other]
    with suppress(tw.DataError):
        actual = infer_participant_ids([Path("/data", f"{name}.nii") for name in names], ids)
        assert len(actual) == len(names)
        assert set(actual) <= {*ids, None}


NAMES = ["a", "2_back", "7", "größe"]


def parse_contrast(text):
    events = pd.DataFrame({"onset": 0, "duration": 0, "trial_type": NAMES})
    participants = [SimpleNamespace(runs=[SimpleNamespace(events=events)])]
    return read_contrasts(tw.Design(contrasts={"c": text}), participants)["c"]


@given(st.lists(st.tuples(st.integers(-3, 3), st.sampled_from(NAMES)), max_size=5))
def test_a_contrast_is_the_sum_of_its_terms(terms):
    text = "".join(f" {'+-'[weight < 0]} {abs(weight)} * `{name}`" for weight, name in terms)
    expected = {name: sum(w for w, n in terms if n == name) / 4 for name in NAMES}
    expected["a"] += 10
    assert parse_contrast(f"(40 * a{text}) / 4") == {name: w for name, w in expected.items() if w}


@given(generate_text(*NAMES, *"+-*/()=`^~:[]{}'."))
def test_any_contrast_is_parsed_or_rejected(text):
    with suppress(tw.TrialwiseError):
        assert np.isfinite(list(parse_contrast(text).values())).all()


@given(generate_text(*"+,", "10", "-4", "a.nii", "/"))
def test_any_region_is_parsed_or_rejected(text):
    builder = RoiMaskBuilder(Grid(brains.SHAPE, brains.AFFINE), brains.BRAIN, [], 9)
    with suppress(tw.TrialwiseError):
        assert builder.build_masks({"region": text})["region"].any()


@given(corrupt_text("onset\tduration\ttrial_type\tgain\n1\t2\ta\t3\n5.5\t0\tb\tn/a\n9\t1\ta\t-1\n"))
def test_corrupt_events_are_read_or_rejected(directory, text):
    (file := directory / "sub-1_events.tsv").write_bytes(text.encode())
    with suppress(tw.TrialwiseError):
        (events,) = tw.fmri_events(file, design={"modulators": ["gain"]}).runs.values()
        assert np.isfinite(events[["onset", "duration"]]).all(axis=None)


TRIALS = [
    "trial,onset,rt,outcome_onset,missed\n1,1,0.5,4,0\n2,9,n/a,n/a,1\n3,17,1,21,0\n",
    "onset,duration,trial_type,trial\n1,1,cue,1\n4,1,outcome,1\n9,2,missed,2\n17,1,cue,3\n19,1,outcome,3\n",
]


@given(st.one_of(map(corrupt_text, TRIALS)))
def test_corrupt_trials_are_read_or_rejected(directory, text):
    (file := directory / "sub-1.csv").write_bytes(text.encode())
    design = {"events": {"cue": {"onset": ["cue_onset", "onset"]}, "outcome": {}}}
    with suppress(tw.TrialwiseError):
        (events,) = tw.fmri_events(file, design=design).runs.values()
        assert np.isfinite(events[["onset", "duration"]]).all(axis=None)


MOTION_ROWS = "0\t0\t0\t0\t0\t0\n0.1\t0.2\t0\t0.01\t0\t0\n0.2\t0\t0\t0\t0\t1e-3\n"
MOTION_FILES = {"rp_a.txt": MOTION_ROWS, "a.tsv": "\t".join(brains.MOTION) + "\n" + MOTION_ROWS}


@pytest.mark.parametrize("name", MOTION_FILES)
@given(data=st.data())
def test_corrupt_motion_is_read_or_rejected(directory, name, data):
    (directory / name).write_bytes(data.draw(corrupt_text(MOTION_FILES[name])).encode())
    with suppress(tw.DataError):
        table = read_motion(directory / name, 3)
        assert np.isfinite(table).sum(axis=None) == 18


ATLASES = {
    "a.txt": '1 Left 7001\n2 "Right side" 7002\n',
    "b.txt": "1,Left\n2,Right\n",
    "a.tsv": "index\tname\n1\tLeft\n2\tRight\n",
    "a.xml": '<a><label index="1">Left</label><label index="2">Right</label></a>',
}


@pytest.fixture(scope="module")
def atlas(directory):
    return brains.save_image(directory / "atlas.nii", np.arange(8).reshape(2, 2, 2) % 3)


@pytest.mark.parametrize("name", ATLASES)
@given(data=st.data())
def test_corrupt_labels_are_read_or_rejected(directory, atlas, name, data):
    (directory / name).write_bytes(data.draw(corrupt_text(ATLASES[name])).encode())
    with suppress(tw.DataError):
        assert list(read_atlas(f"{atlas},{directory / name}").labels) == [1, 2]


def test_label_columns_are_read_by_name_and_duplicates_rejected(atlas, write):
    with_header = write("index,yeo7,name\n1,visual,Left\n2,motor,Right\n", "headed.csv")
    assert read_atlas(f"{atlas},{with_header}").labels == {1: "Left", 2: "Right"}
    with_duplicate = write("1 Left\n2 Right\n1 Middle\n", "twice.txt")
    with pytest.raises(tw.DataError, match="several names for 1"):
        read_atlas(f"{atlas},{with_duplicate}")
