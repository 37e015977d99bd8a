import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import returnn_bridge as rb
from returnn_bridge.writing import write_parquet
from tests.cli.helpers import LABELS, error_of, report, run, utterances, write_hdf, write_oggzip
from tests.helpers import ROOT

SAMPLE = ROOT / "tests/samples/converted-1.npz"


def contents(samples):
    def exactly(value):
        return value if isinstance(value, str) else (value.dtype, value.shape, value.tobytes())

    return [{key: exactly(value) for key, value in sample.items()} for sample in samples]


def assorted():
    tags = ["z/../b", "", "z/../b", "ä \n[x]"]
    return [
        {
            "seq_tag": tag,
            "video": np.full((n, 2, 3), np.nan if n == 2 else -0.0, np.float16),
            "big": np.full(3, 2**64 - 1 - n, np.uint64),
            "mask": np.arange(3 - n) % 2 == 0,
            "weight": np.float32(n / 3),
            "text": "ü" * n,
        }
        for n, tag in enumerate(tags)
    ]


def convert_through(path, suffixes):
    for number, suffix in enumerate(suffixes):
        assert report("convert", path, f"{number}{suffix}")["lost"] == []
        yield rb.open_source(path := f"{number}{suffix}")


ROUND = [".npz", ".hdf", ".parquet", ".hdf", ".npz", ".parquet"]


def test_labels_and_values_survive_every_way(hdf):
    for copy in convert_through(hdf, ROUND):
        assert contents(copy) == contents(utterances())
        assert (copy.fields["classes"].classes, list(copy.fields["classes"].labels)) == (5, LABELS)


def test_types_shapes_and_odd_tags_survive_every_way():
    write_parquet(assorted(), "a.parquet")
    for copy in convert_through("a.parquet", ROUND):
        assert contents(copy) == contents(assorted())


def test_audio_survives_every_way():
    original = contents(rb.open_source(write_oggzip(Path("a.zip"), 10)))
    for copy in convert_through("a.zip", [".hdf", ".zip", ".parquet", ".zip", ".npz", ".zip"]):
        assert contents(copy) == original


def test_rows_of_one_shape_make_an_npy():
    rows = np.arange(24, dtype=np.int16).reshape(4, 3, 2)
    np.save("a.npy", rows)
    list(convert_through("a.npy", [".hdf", ".npy"]))
    np.testing.assert_array_equal(np.load("1.npy"), rows, strict=True)


def test_an_npz_is_plain_numpy_and_opens_in_a_glob(hdf):
    run("convert", hdf, "a.npz", "--key", "y=classes")
    with np.load("a.npz") as stored:
        assert stored["y:seq_len"].tolist() == [2, 1, 4, 0, 6, 1]
        assert (stored["y"][3:7].tolist(), stored["seq_tag"][2]) == ([2, 3, 4, 0], "utt-2")
        np.savez_compressed("b.npz", **stored)
    both = rb.open_source("*.npz")
    assert (len(both), both[8]["y"].tolist(), both.fields["y"].classes) == (12, [2, 3, 4, 0], 5)


def test_the_first_version_of_the_npz_still_opens():
    assert contents(rb.open_source(SAMPLE)) == contents(assorted())


@settings(max_examples=25)
@given(st.data())
def test_a_damaged_npz_is_data_or_an_error(tmp_path_factory, data):
    with np.load(SAMPLE) as stored:
        arrays = dict(stored)
    name = data.draw(st.sampled_from(sorted(arrays)))
    odd = [[-1, 2**62, 2**62, 7], [[1]], [0.5] * 4, "[" * 10**4, '{"version": 1, "fields": [3]}', 3]
    arrays[name] = data.draw(st.sampled_from([*odd, *arrays.values(), None]))
    path = tmp_path_factory.mktemp("npz") / "a.npz"
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})
    try:
        assert len(list(source := rb.open_source(path))) == len(source)
    except rb.Error as error:
        assert "a.npz" in str(error)


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("train.hdf", "a.npy", "holds one key"),
        ("train.hdf", "a.npy --key data", "one shape"),
        ("even.hdf", "a.npy --key data", "the tags ('utt-0' becomes 'seq-0')"),
        ("even.hdf", "a.zip", "pass --sample-rate"),
        ("even.hdf", "a.zip --sample-rate 8000", "a.zip: cannot keep the key 'classes'"),
        ("clips.zip", "a.zip --codec vorbis", "the values of 'data'"),
        ("odd.parquet", "a.hdf --key nested", "'nested'"),
        ("odd.parquet", "a.npz --key nested", "'nested'"),
        ("odd.parquet", "a.npz --key holes", "'holes'"),
        ("odd.parquet", "a.hdf --key nul", "NUL"),
        (
            "odd.parquet",
            "a.zip --key data=pcm --sample-rate 8000",
            "int16[2] becomes float32[2, 1]",
        ),
        ("complex.npy", "a.parquet", "complex"),
    ],
)
def test_what_cannot_be_kept_is_refused_and_leaves_nothing(hdf, source, arguments, message):
    write_hdf("even.hdf", utterances([4] * 9))
    write_oggzip(Path("clips.zip"), 1)
    np.save("complex.npy", np.ones((2, 2), complex))
    odd = {"nested": [{"a": 1}] * 2, "holes": [[1], None], "nul": ["a", "\0"]}
    odd["pcm"] = pa.array([[1, 2]] * 2, pa.list_(pa.int16()))
    pq.write_table(pa.table(odd), "odd.parquet")
    before = sorted(os.listdir())
    assert message in error_of("convert", source, *arguments.split())
    assert sorted(os.listdir()) == before


def test_a_loss_can_be_accepted():
    write_oggzip(Path("a.zip"))
    result = run("convert", "a.zip", "b.zip", "--codec", "vorbis", "--lossy")
    assert result.stderr.startswith("Warning: b.zip does not keep the values of 'data'")
    assert rb.open_source("b.zip")[3]["text"] == "ä 3"


def test_nothing_is_replaced_unasked_or_by_a_failure(hdf):
    Path("a.npz").write_text("mine")
    os.symlink("nowhere", "link.npz")
    write_oggzip(Path("bad.zip"), contents={3: b"noise"})
    assert "--overwrite" in error_of("convert", hdf, "a.npz")
    assert "--overwrite" in error_of("convert", hdf, "link.npz")
    assert "clip/3" in run("convert", "bad.zip", "a.npz", "--overwrite", status=1).stderr
    assert Path("a.npz").read_text() == "mine"
    run("convert", hdf, hdf, "--overwrite", "--key", "data")
    assert list(rb.open_source(hdf).fields) == ["data"]
    assert sorted(os.listdir()) == ["a.npz", "bad.zip", "link.npz", hdf]


def test_real_parquet_files_are_kept_or_refused(real_data):
    for path in sorted((real_data / "parquet").glob("*.parquet")):
        if path.name == "nullable.impala.parquet":
            assert "'int_map' does not fit" in error_of("convert", path, path.name)
            continue
        run("convert", path, path.name)
        copy, original = pq.read_table(path.name).drop(["seq_tag"]), pq.read_table(path)
        np.testing.assert_equal(copy.to_pylist(), original.to_pylist())


def test_byte_labels_fit_hdf_only_with_lossy():
    Path("a.txt").write_text("ä b\n", encoding="utf-8")
    source = "a.txt", "--vocab", "bytes"
    assert "the labels of 'data'" in error_of("convert", *source, "a.hdf")
    for target in (["a.hdf", "--lossy"], ["a.parquet"], ["a.npz"]):
        run("convert", *source, *target)
        assert bytes(rb.open_source(target[0])[0]["data"].tolist()) == "ä b".encode()


def test_a_terminated_conversion_leaves_no_draft(hdf):
    Path("a.config").write_text("""
import os, signal
def stop(samples, **_):
    for sample in samples:
        if any(name.endswith(".tmp") for name in os.listdir()):
            signal.raise_signal(signal.SIGTERM)
        yield sample
data = {"class": "HDFDataset", "files": ["train.hdf"]}
train = {"class": "PostprocessingDataset", "dataset": data, "map_seq_stream": stop}
""")
    command = [sys.executable, "-m", "returnn_bridge.cli", "convert", "a.hdf"]
    flags = ["--config", "a.config", "--epoch", "1"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (143, "")
    assert sorted(os.listdir()) == ["a.config", "train.hdf"]
