"""Every format gives exactly the rows that were saved, or an error that names the cause."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rebatch import UsageError
from rebatch.datasets import delimited, pieces
from rebatch.datasets.reading import DataSet, open_data, seekable


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pieces, "BATCH_BYTES", 256)
    monkeypatch.setattr(delimited, "BATCH_BYTES", 64)


def table(data, start=0, stop=None):
    data = open_data(Path(data)) if isinstance(data, str) else data
    data = DataSet.model_validate_json(data.model_dump_json())
    batches = list(data.read(start, data.rows if stop is None else stop))
    assert all(batch.schema.equals(data.schema(), check_metadata=True) for batch in batches)
    return pa.Table.from_batches(batches, data.schema()).to_pydict()


def write(name, columns, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name, **options)


def numbers(name, count=100):
    x = np.arange(count)
    if name.endswith(".csv"):
        Path(name).write_text("\n".join(["x", *map(str, x)]))
    elif name.endswith(".npy"):
        np.save(name, x)
    elif name.endswith(".npz"):
        (np.savez_compressed if "packed" in name else np.savez)(name, x=x)
    else:
        write(name, {"x": x}, row_group_size=count if "whole" in name else 10)
    return open_data(Path(name))


COPIED = ["x.csv", "packed.npz", "whole.parquet"]


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.parquet", *COPIED])
def test_ranges_samples_and_copies(name):
    data = numbers(name)
    fast = seekable(data, 7, Path("copy"))
    assert (fast is not data) == Path("copy").exists() == (name in COPIED)
    assert (fast.path, fast.files) == (Path(name).absolute(), [Path(name).absolute()])
    stamps = [file.stat() for file in Path().glob("copy/*")]
    assert seekable(data, 7, Path("copy")) == fast
    assert stamps == [file.stat() for file in Path().glob("copy/*")]
    for one in (data, fast):
        for start, stop in [(0, 100), (0, 1), (9, 75), (99, 100), (5, 5)]:
            assert table(one, start, stop) == {"x": list(range(start, stop))}
        rows = one.sample(20, 0)["x"].to_pylist()
        assert len(set(rows)) == 20 and rows[0] < 25 and rows[-1] > 75
        assert rows == one.sample(20, 0)["x"].to_pylist() != one.sample(20, 1)["x"].to_pylist()
        assert one.sample(500, 0)["x"].to_pylist() == list(range(100))
        assert len(one.sample(1, 0)) == 1


def test_a_copy_of_other_rows_is_not_used():
    seekable(numbers("x.csv"), 7, Path("copy"))
    Path("x.csv").write_text("x\n" + "5\n" * 100)
    assert table(seekable(open_data(Path("x.csv")), 7, Path("copy"))) == {"x": [5] * 100}


def test_cuts():
    data = numbers("x.parquet")
    assert data.cuts(32, exact=True) == [0, 32, 64, 96, 100]
    assert data.cuts(32, exact=False) == [0, 30, 60, 90, 100]
    assert data.cuts(1, exact=False) == list(range(101))
    assert data.cuts(500, exact=False) == [0, 100]


def test_a_file_that_shrank_is_named():
    data = numbers("x.parquet")
    numbers("x.parquet", 50)
    with pytest.raises(UsageError, match=r"x\.parquet.*fewer rows"):
        table(data)


def test_a_folder_is_one_table():
    fixed, large = pa.list_(pa.float32(), 2), pa.large_list(pa.float64())
    first = {"x": pa.array([[1, 2]], fixed), "id": pa.array(["a"]).dictionary_encode(), "n": [None]}
    write("d/day=9/site=a%20b/part.parquet", first | {"__index_level_0__": [7]})
    write("d/day=10/site=7/000000_0", {"n": [3], "id": ["b"], "x": pa.array([[0.1]], large)})
    write("d/day=11/site=__HIVE_DEFAULT_PARTITION__/p.pq", {"n": [0.5], "id": ["c"], "x": [None]})
    write("d/empty.parquet", {"other": pa.array([], pa.int8())})
    write("d/_temporary/part.parquet", {"other": [1]})
    for litter in ("_SUCCESS", ".part.parquet.crc", "README.md"):
        Path("d", litter).write_text("litter")
    assert table("d") == {
        "x": [[1, 2], [0.1], None],
        "id": ["a", "b", "c"],
        "n": [None, 3, 0.5],
        "day": [9, 10, 11],
        "site": ["a b", "7", None],
    }


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"x": ["a"]}, "holds string in the column 'x'"),
        ({"y": [1]}, "lacks the column 'x'"),
        ({"x": [2**60 + 1]}, "not in range"),
        (b"PAR1 cut short", "magic bytes"),
        (b"", "0 bytes"),
    ],
)
def test_the_odd_file_of_a_folder_is_named(second, cause):
    write("d/a.parquet", {"x": [0.5]})
    if isinstance(second, bytes):
        Path("d/b.parquet").write_bytes(second)
    else:
        write("d/b.parquet", second)
    with pytest.raises(UsageError, match=rf"b\.parquet.*{cause}"):
        table("d")


def test_batches_are_bounded_in_bytes_even_if_the_file_is_tiny(monkeypatch):
    monkeypatch.setattr(pieces, "BATCH_BYTES", 50_000)
    for rows in (["a" * 8000] * 200, [[0.0] * 1000] * 200, [{"text": ["a" * 8000]}] * 200):
        write("x.parquet", {"x": rows})
        assert max(batch.nbytes for batch in open_data(Path("x.parquet")).read(0, 200)) < 60_000


CUBE = np.arange(240).reshape(20, 3, 4)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "array",
    [
        *(CUBE.astype(kind) for kind in ("f2", ">f4", "u1", ">U3", "S3")),
        np.asfortranarray(CUBE),
        CUBE % 3 == 0,
        CUBE[:, :0],
        np.array(["é\0b"] * 20),
    ],
)
def test_arrays(save, array):
    name = "x.npy" if save is np.save else "x.npz"
    save(name, array) if save is np.save else save(name, x=array)
    assert table(name, 3, 19) == {"x": array[3:19].tolist()}


def test_fields_and_shared_arrays():
    records = np.array([(1, [2, 3]), (4, [5, 6])], [("id", ">i4"), ("v", "f4", 2)])
    np.savez("x.npz", records=records, rate=16000, scale=[[1, 2]])
    shared = {"rate": [16000] * 2, "scale": [[1, 2]] * 2}
    assert table("x.npz") == {"id": [1, 4], "v": [[2, 3], [5, 6]], **shared}


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": np.ones(3), "b": np.ones(4)}, "'a': 3, 'b': 4"),
        ({"a": np.array([{}, {}])}, "pickled"),
        ({"ids/0": np.ones(3), "ids/1": np.ones(3)}, "an array for each row"),
        ({"a": np.ones((0, 3)), "b": 1}, "no rows"),
        ({"a": 1}, "no rows"),
        ({"a": np.ones(2, complex)}, r"x\.npz"),
    ],
)
def test_refused_arrays(arrays, cause):
    np.savez("x.npz", **arrays)
    with pytest.raises(UsageError, match=cause):
        open_data(Path("x.npz"))


def test_refused_paths():
    numbers("x.npy")
    Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    Path("folder").mkdir()
    for name in ("x.xlsx", "x.npz", "x.csv.gz"):
        Path(name).write_text("text")
    causes = {"x.npy": "cut short", "gone.csv": "does not exist", "x.npz": "not a zip file"}
    causes |= {"x.xlsx": "not a data set", "folder": "not a data set", "x.csv.gz": "gzip"}
    for name, cause in causes.items():
        with pytest.raises(UsageError, match=f"{name}.*{cause}"):
            open_data(Path(name))


@pytest.mark.parametrize(
    "text",
    [
        'id,x,n\n"a\nb",1.5,1\n007,1.234,\n',
        '\ufeffid,x,n\r\n"a\nb",1.5,1\r\n007,1.234,',
        'id,x,n\r"a\nb",1.5,1\r\r007,1.234,\r',
        'sep=|\nid|x|n\n"a\nb"|1.5|1\n007|1.234|\n',
        'id;x;n\n"a\nb";1,5;1\n007;1,234;\n;;\n',
        'id\tx\tn\n"a\nb"\t1,5\t1\n007\t1,234\t\n',
        '\n id , x ,n,,\n"a\nb", 1.5 ,1,,\n007,1.234, ,,\n,,,,\n\n',
    ],
)
def test_csv_as_spreadsheets_save_it(text):
    Path("x.csv").write_bytes(text.encode())
    Path("x.csv.gz").write_bytes(gzip.compress(text.encode()))
    clean = {"id": ["a\nb", "007"], "x": [1.5, 1.234], "n": [1, None]}
    assert table("x.csv") == table("x.csv.gz") == clean


@pytest.mark.parametrize("odd", ["007", "1" * 20, "NA", "1,234", "1 234", "1e999", " text"])
def test_one_late_cell_keeps_a_column_text(odd):
    Path("x.csv").write_text("x\n" + "1\n" * 50 + f'"{odd}"')
    assert table("x.csv") == {"x": ["1"] * 50 + [odd]}


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("x;y\n1,5;a,b\nNA;c", {"x": ["1.5", "NA"], "y": ["a,b", "c"]}),
        ("x;y\n1,234;1", {"x": ["1,234"], "y": [1]}),
        ("x\n1\n\n2\n\n", {"x": [1, None, 2]}),
        (",x\n0,1\n", {"column_1": [0], "x": [1]}),
        (f"x\n{2**53 + 1}\n" + "0.5\n" * 9, {"x": [str(2**53 + 1)] + ["0.5"] * 9}),
    ],
)
def test_csv_cells(text, columns):
    Path("x.csv").write_text(text)
    assert table("x.csv") == columns


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'a,b\n"x\ny",1\n1,2,3\n', "line 4 has 3 cells"),
        (b"a,b\n1,5,\n", "line 2 has 3 cells"),
        (b"Title\na,b\n1,2\n", "title"),
        (b'a,b\n1,"x\n2,y\n', "quote in line 2"),
        (b"a, a\n1,2\n", "'a' twice"),
        (b"r0,1.5\nr1,2.5\n", "header"),
        (b"1,2\n3,4\n", "header"),
        (b"a;b\n1.200;1,5\n", "'1.200' in the column 'a'"),
        (b"a;b\n1.200;1\n", "thousands"),
        (b"a\n1.200\n1.200.000\n", "thousands"),
        ("a,b\n1,2".encode("utf-16"), "UTF-8"),
        ("a,b\n1,2".encode("utf-16-le"), "UTF-8"),
        ("a,b\né,2".encode("cp1252"), "UTF-8"),
        (b"a,b\n", "no rows"),
        (b"", "no rows"),
    ],
)
def test_refused_csv(text, cause):
    Path("x.csv").write_bytes(text)
    with pytest.raises(UsageError, match=rf"x\.csv.*{cause}"):
        open_data(Path("x.csv"))


def test_a_job_imports_nothing_slow():
    numbers("x.parquet"), numbers("x.npy")
    script = """
import pathlib, sys
from rebatch.datasets.reading import open_data
for name in ("x.parquet", "x.npy"):
    list(open_data(pathlib.Path(name)).read(0, 100))
print(sorted({"onnx", "pandas", "pyarrow.dataset"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
