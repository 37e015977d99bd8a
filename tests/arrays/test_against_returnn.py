"""The compat classes of this area, beside the returnn package."""

import h5py
import numpy as np
import pytest
import returnn.datasets
import returnn.datasets.hdf as returnn_hdf

import returnn_bridge as rb
from returnn_bridge import compat
from tests.arrays.files import assert_same, assert_same_samples, sequences, write_returnn_hdf
from tests.arrays.sprint_files import ALIGNMENTS, feature_entry, write_cache, write_label_files
from tests.arrays.test_numpy_dump import DATA, write_dump


def epoch_of(dataset, epoch=1):
    dataset.init_seq_order(epoch)
    dataset.load_seqs(0, dataset.num_seqs)
    keys, rows = dataset.get_data_keys(), range(dataset.num_seqs)
    return [
        {"seq_tag": dataset.get_tag(r), **{k: dataset.get_data(r, k) for k in keys}} for r in rows
    ]


def description(dataset):
    questions = (dataset.get_data_dim, dataset.get_data_dtype, dataset.is_data_sparse)
    return [(key, *(ask(key) for ask in questions)) for key in dataset.get_data_keys()]


def assert_like_returnn(config, epochs=(1, 2)):
    ours, theirs = compat.init_dataset(config), returnn.datasets.init_dataset(dict(config))
    for epoch in epochs:
        assert_same_samples(epoch_of(ours, epoch), epoch_of(theirs, epoch))
    return ours, theirs


def hdf_config(*files, **options):
    return {"class": "HDFDataset", "files": [str(file) for file in files], **options}


@pytest.mark.parametrize("ordering", ["default", "sorted_reverse", "laplace:.20"])
def test_the_real_hdf_and_cache(real_data, ordering):
    folder, options = real_data / "fsdd_returnn", {"seq_ordering": ordering, "partition_epoch": 2}
    ours, theirs = assert_like_returnn(hdf_config(folder / "logmel.hdf", **options))
    assert (description(ours), ours.labels) == (description(theirs), theirs.labels)
    caches = {"data": {"filename": str(folder / "logmel.cache")}}
    ours, theirs = assert_like_returnn({"class": "SprintCacheDataset", "data": caches, **options})
    assert description(ours) == description(theirs)


def test_several_files_without_inputs(tmp_path):
    files = []
    for seed in range(3):
        streams = {"y": sequences(9, seed=seed), "x": sequences(9, (100,), "f4", seed=9 + seed)}
        tags = [f"{seed}/{row}" for row in range(9)]
        files.append(write_returnn_hdf(tmp_path / f"{seed}.hdf", streams, tags))
    ours, theirs = assert_like_returnn(hdf_config(*files, seq_ordering="laplace:3"))
    assert (description(ours), ours.labels) == (description(theirs), theirs.labels)
    grown = compat.HDFDataset(seq_ordering="laplace:3")
    for file in files:
        grown.add_file(file)
    assert_same_samples(epoch_of(grown), epoch_of(theirs))


IDS = np.int32([[1, 0, 1], [0, 1, 9]])
CUBE = np.arange(48, dtype="f4").reshape(2, 3, 4, 2)
EXTRAS = {"ids": IDS, "score": np.array([0.5, 2]), "dense": CUBE[:, 0]}
WRITTEN = {
    "sparse": ({"dim": 2, "ndim": 1, "labels": ["a", "é"]}, IDS, [3, 2], None),
    "no dim": ({"dim": None}, IDS, np.array([3, 1]), None),
    "extras": ({"dim": 2}, CUBE[:, 0], {0: [4, 1]}, EXTRAS),
    "declared extras": (
        {
            "dim": 2,
            "extra_type": {"ids": (10, 1, "int16")},
            "extra_labels": {"ids": [*"0123456789"]},
        },
        CUBE[:, 0],
        [4, 1],
        {"ids": IDS},
    ),
    "two varying axes": ({"dim": 2, "ndim": 3}, CUBE, {0: [3, 2], 1: [4, 1]}, None),
    "no varying axis": ({"dim": 2, "ndim": 1}, CUBE[:, 0, 0], {}, None),
    "scalars": ({"dim": None, "ndim": 0}, IDS[:, 0], {}, None),
}


@pytest.mark.parametrize("case", WRITTEN)
def test_simple_writer(tmp_path, case):
    options, inputs, lengths, extra = WRITTEN[case]
    for name, names in (("ours", compat), ("theirs", returnn_hdf)):
        writer = names.SimpleHDFWriter(str(tmp_path / name), **options)
        for tags in (["a", "b"], ["c", "dä"]):
            writer.insert_batch(inputs, lengths, tags, extra)
        writer.close()
    read = [assert_like_returnn(hdf_config(tmp_path / name)) for name in ("ours", "theirs")]
    expected = read[1][1]
    for dataset in (*read[0], read[1][0]):
        assert_same_samples(epoch_of(dataset), epoch_of(expected))
        assert (description(dataset), dataset.labels) == (description(expected), expected.labels)


def test_simple_writer_extends_and_publishes_only_whole_files(tmp_path):
    path = tmp_path / "a.hdf"
    first = returnn_hdf.SimpleHDFWriter(str(path), dim=2, ndim=1, labels=["a", "b"])
    first.insert_batch(IDS, [3, 2], ["a", "b"])
    first.close()
    with pytest.raises(rb.ConfigError, match="exists already"):
        compat.SimpleHDFWriter(path, dim=2)
    with compat.SimpleHDFWriter(path, dim=2, ndim=1, extend_existing_file=True) as writer:
        writer.insert_batch(IDS, [1, 0], [b"c", b"d"])
        assert len(rb.open_source(path)) == 2
    failing = compat.SimpleHDFWriter(path, dim=2, ndim=1, extend_existing_file=True)
    with pytest.raises(rb.DataError, match=r"'f': seq_len says \[4\]"):
        failing.insert_batch(IDS, [1, 4], ["e", "f"])
    with pytest.raises(rb.ConfigError, match="has failed"):
        failing.close()
    assert list(tmp_path.iterdir()) == [path]
    source = rb.open_source(path)
    assert [sample["data"].tolist() for sample in source] == [[1, 0, 1], [0, 1], [1], []]
    assert (source.tags().tolist(), source.fields["data"].labels) == ([*"abcd"], ("a", "b"))


@pytest.mark.parametrize("kind", ["hdf", "text"])
@pytest.mark.parametrize("part", [{}, {"epoch": 2, "end_seq": 3}])
def test_dataset_writer(tmp_path, kind, part):
    streams = {"data": sequences(9, (3,), "f4"), "classes": sequences(9, seed=1)}
    config = hdf_config(write_returnn_hdf(tmp_path / "in.hdf", streams), seq_ordering="random")
    with h5py.File(tmp_path / "in.hdf", "r+") as file:
        del file["targets/labels/classes"]
        file["targets/labels/classes"] = np.arange(100).astype("S2")
    if kind == "text":
        (tmp_path / "in.txt").write_text("a\nbc\nd e\nf\ngh\n")
        vocabulary = {"class": "Utf8ByteTargets"}
        config = {
            "class": "LmDataset",
            "corpus_file": str(tmp_path / "in.txt"),
            "orth_vocab": vocabulary,
        }
    read = []
    for number, (writers, datasets) in enumerate(
        [(returnn_hdf, returnn.datasets), (compat, compat), (compat, returnn.datasets)]
    ):
        writer = writers.HDFDatasetWriter(str(tmp_path / f"{number}.hdf"))
        writer.dump_from_dataset(
            datasets.init_dataset(dict(config)), use_progress_bar=False, **part
        )
        writer.close()
        read.append(assert_like_returnn(hdf_config(tmp_path / f"{number}.hdf"))[1])
        assert_same_samples(epoch_of(read[-1]), epoch_of(read[0]))
        assert description(read[-1]) == description(read[0])


@pytest.mark.parametrize(
    ("classes", "first_class"),
    [("phoneme_file", 0), *(("state_tying_file", first) for first in (118, 119, 32_758, 32_759))],
)
def test_features_with_alignments(tmp_path, classes, first_class):
    files = write_label_files(tmp_path, first_class)
    labeling = {
        "silence_phone": "si",
        **{name: files[name] for name in ("allophone_file", classes)},
    }
    features = {"c/1": feature_entry(np.ones((3, 2))), "c/2": feature_entry(np.eye(5, 2))}
    write_cache(tmp_path / "1.cache", features, "zlib")
    write_cache(tmp_path / "2.cache", ALIGNMENTS)
    (tmp_path / "2.bundle").write_text("2.cache\n")
    data = {
        "classes": {"filename": str(tmp_path / "2.bundle"), "allophone_labeling": labeling},
        "data": {"filename": str(tmp_path / "1.cache"), "data_type": "feat"},
    }
    config = {"class": "SprintCacheDataset", "data": data, "seq_ordering": "sorted_reverse"}
    ours, theirs = assert_like_returnn(config)
    assert description(ours) == description(theirs)
    del data["classes"]["allophone_labeling"]
    with pytest.raises(rb.ConfigError, match="need allophone_labeling"):
        compat.init_dataset(config)


def test_numpy_dump_keeps_the_last_file(tmp_path):
    sizes = {"num_inputs": 3, "num_outputs": {"classes": (4, 1)}}
    config = {"class": "NumpyDumpDataset", "prefix": write_dump(tmp_path), "start_seq": 1, **sizes}
    ours, _ = assert_like_returnn({**config, "end_seq": 3})
    assert ours.num_outputs == {"data": (3, 2), "classes": (4, 1)}
    assert_same([sample["data"] for sample in rb.pipe(config)], DATA[1:])
    with pytest.raises(rb.ConfigError, match="says 4"):
        compat.init_dataset({**config, "num_inputs": 4})


def write_nextgen(path):
    streams = {
        "feature_sequence": [np.eye(3, 2, dtype="f4"), np.ones((1, 2), "f4")],
        "sparse": [np.int16([1, 0, 1]), np.int16([1])],
        "segment_alignment": [[[1, 2], [0, 1]], [[1, 1]]],
    }
    with h5py.File(path, "w") as file:
        file["seq_names"] = ["c/long", "short"]
        for parser, arrays in streams.items():
            stream = file.create_group(f"streams/{parser[:4]}")
            stream.attrs["parser"], stream["feature_names"] = parser, ["x", "y"]
            stream["data/c\\long"], stream["data/short"] = arrays
    return {"class": "NextGenHDFDataset", "input_stream_name": "feat", "files": [path]}


def test_nextgen_by_hand_since_returnn_cannot_read_it(tmp_path):
    config = write_nextgen(tmp_path / "a.hdf")
    dataset = compat.init_dataset({**config, "seq_ordering": "sorted"})
    short, long = epoch_of(dataset)
    assert (short["seq_tag"], long["seq_tag"]) == ("short", "c/long")
    assert_same([long["data"], long["feat"]], [np.eye(3, 2, dtype="f4")] * 2)
    assert_same([long["spar"], long["segm"]], [np.int16([1, 0, 1]), np.int32([1, 0, 1, 1, 0, 1])])
    assert dataset.num_outputs == {"data": (2, 2), "feat": (2, 2), "spar": (2, 1), "segm": (2, 1)}
    assert rb.open_source(tmp_path / "a.hdf").lengths("segm").tolist() == [6, 2]


@pytest.mark.parametrize("value", [None, np.ones((1, 3), "f4"), np.ones(2, "f4")])
def test_nextgen_with_a_bad_sequence(tmp_path, value):
    config = write_nextgen(tmp_path / "a.hdf")
    with h5py.File(tmp_path / "a.hdf", "r+") as file:
        del file["streams/feat/data/short"]
        if value is not None:
            file["streams/feat/data/short"] = value
    with pytest.raises(rb.DataError, match="a.hdf: sequence 'short': 'feat' is"):
        list(rb.pipe(config))
