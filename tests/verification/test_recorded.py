"""Recorded rows are used as they are or refused, and none is dropped in silence."""

import io
import json
import zipfile

import numpy as np
import pytest
from verification.models import Case, weights

import rebatch

pytestmark = pytest.mark.usefixtures("few_rows")

LOOKUP = Case(
    "(int64[B,1] ids) => (float[B,1,4] y)", "y = Gather(w, ids)", "", {"w": weights(9, 4)}
)


def verify(case, folder, **arrays):
    np.savez(folder / "rows.npz", **arrays)
    return rebatch.verify(case.original(folder), case.twin(folder), inputs=folder / "rows.npz")


def casting(element):
    return Case(f"({element}[B,1] x) => (float[B,1] y)", "y = Cast<to=1>(x)")


def test_rejected_rows_are_counted_and_explained(tmp_path):
    check = verify(LOOKUP, tmp_path, ids=[[0], [1], [77], [3], [4], [99], [6], [7]])
    (note,) = (note for note in check.notes if "recorded" in note)
    assert check.passed
    assert "rejects 2 of the 8 recorded rows, which were not checked: 2, 5 " in note
    assert "idx=77" in note


def test_a_recording_without_a_valid_row_is_blamed(tmp_path):
    with pytest.raises(rebatch.ModelError, match=r"rejects every recorded row.*idx=77"):
        verify(LOOKUP, tmp_path, ids=[[77], [77]])


def test_whole_floats_are_ids(tmp_path):
    check = verify(LOOKUP, tmp_path, ids=[[0.0], [3.0], [8.0]])
    assert check.passed
    assert not any("recorded" in note for note in check.notes)


@pytest.mark.parametrize(
    ("element", "value", "message"),
    [
        ("int64", 1.7, "holds 1.7 in row 1"),
        ("int64", np.nan, "holds nan in row 1"),
        ("int64", 2.0**63, "in row 1"),
        ("int32", 2**31, "holds 2147483648 in row 1"),
        ("uint8", -1, "holds -1 in row 1"),
        ("uint64", -1, "holds -1 in row 1"),
        ("bool", 2, "holds 2 in row 1"),
        ("float", 1e300, "in row 1"),
        ("float", 1j, "holds complex128 values"),
        ("float", "one", "but the input takes float32"),
        ("string", 1, "takes strings"),
        ("string", b"\xff", "not UTF-8"),
    ],
)
def test_a_value_that_the_input_cannot_hold_is_refused(element, value, message, tmp_path):
    with pytest.raises(rebatch.UsageError, match=message):
        verify(casting(element), tmp_path, x=[[0], [value]])


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def zipped(member):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("ids.npy", member)
    return file.getvalue()


IDS = npy(np.arange(900).reshape(-1, 1) % 9)
ODD_FILES = {
    "empty": b"",
    "one bare array": IDS,
    "cut short": zipped(IDS)[:100],
    "damaged compression": zipped(IDS)[:40] + b"\xff" * 20 + zipped(IDS)[60:],
    "not an array": zipped(b"text"),
    "damaged header": zipped(IDS.replace(b"(900, 1), }", b"(900, 1,  {")),
    "impossible size": zipped(IDS.replace(b"(900, 1), }" + b" " * 12, b"(900000000000000, 1), }")),
    "pickled": zipped(npy(np.array([[None]]))),
    "records": zipped(npy(np.zeros((3, 1), "i4,f4"))),
    "dates": zipped(npy(np.zeros((3, 1), "M8[s]"))),
    "no rows": zipped(npy(np.zeros((0, 1), int))),
}


@pytest.mark.parametrize("flag", ["--inputs", "--replay"])
@pytest.mark.parametrize("kind", ODD_FILES)
def test_an_odd_file_gets_a_message(kind, flag, tmp_path, command):
    (rows := tmp_path / "rows.npz").write_bytes(ODD_FILES[kind])
    status, lines = command("verify", LOOKUP.original(tmp_path), LOOKUP.twin(tmp_path), flag, rows)
    assert status == 2
    assert "rows.npz" in lines[-1]


@pytest.mark.parametrize(
    "damage", [{"steps": 0}, {"compared": []}, {"inputs": []}, {"state": 3}, {"settings": "none"}]
)
def test_damaged_failing_rows_get_a_message(damage, tmp_path, command):
    about = {"format": 1, "purpose": "", "inputs": {"ids": "int64"}, "state": {}, "steps": 1}
    about |= {"one_row": False, "compared": [True], "settings": {}} | damage
    np.savez(rows := tmp_path / "rows.npz", about=json.dumps(about), input_0=[[[[1]]]])
    files = LOOKUP.original(tmp_path), LOOKUP.twin(tmp_path)
    status, lines = command("verify", *files, "--replay", rows)
    assert status == 2
    assert "is not a failure that rebatch saved" in lines[-1]
