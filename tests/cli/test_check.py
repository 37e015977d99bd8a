import gzip
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli.helpers import report, run, utterances, write_hdf, write_oggzip


def problems(*arguments, by="tag"):
    found = report("check", *arguments, status=1)["problems"]
    return [(problem["kind"], problem[by]) for problem in found]


def config_of(dataset):
    Path("train.config").write_text(f"train = {dataset!r}")
    return "--config", "train.config"


def hdf_dataset(*files, **options):
    return {"class": "HDFDataset", "files": list(files), **options}


def meta(**options):
    datasets = {"audio": hdf_dataset("audio.hdf"), "labels": hdf_dataset("labels.hdf")}
    keys = {"data": ("audio", "data"), "classes": ("labels", "classes")}
    return {"class": "MetaDataset", "datasets": datasets, "data_map": keys, **options}


def test_every_bad_value_and_tag_is_listed():
    samples = utterances([4] * 300)
    samples[0]["data"][0, 0] = samples[299]["data"][3, 1] = np.nan
    samples[64]["data"][2:] = np.inf
    samples[64]["classes"][1], samples[63]["classes"][0] = 5, -1
    samples[10] = utterances([0])[0] | {"seq_tag": ""}
    samples[7]["seq_tag"] = samples[200]["seq_tag"] = "utt-3"
    write_hdf("bad.hdf", samples)
    assert problems("bad.hdf", by="position") == [
        ("not_finite", 0),
        ("missing_tag", 10),
        ("label", 63),
        ("not_finite", 64),
        ("label", 64),
        ("not_finite", 299),
        ("duplicate_tag", 7),
        ("duplicate_tag", 200),
    ]
    result = run("check", "bad.hdf", status=1)
    assert "'utt-64', position 64: 'data' holds inf at frame 2 (2 frames are bad)" in result.stdout
    assert "'classes' holds 5 at frame 1, outside 0 to 4" in result.stdout
    assert result.stdout.count("\n") == 8
    assert result.stderr.startswith("Error: read 300 sequences and found 8 problems: 3 not_finite")


def test_classes_can_be_given(hdf):
    assert "no problem" in run("check", hdf).stdout
    assert problems(hdf, "--classes", "classes=4") == [("label", "utt-2"), ("label", "utt-4")]


def test_damaged_audio_and_wrong_durations():
    write_oggzip(Path("a.zip"), 7, durations={0: 9.0, 5: 0.1}, contents={2: b"noise", 3: None})
    assert problems("a.zip") == [
        ("duration", "clip/0"),
        ("damaged", "clip/2"),
        ("damaged", "clip/3"),
        ("duration", "clip/5"),
    ]


def test_nulls_and_nested_numbers():
    columns = {
        "x": [[1.0], None, [2.0, None], [float("nan")]],
        "score": [float("inf"), 1.0, 2.0, 3.0],
        "note": [None, {"weight": float("nan")}, None, None],
    }
    pq.write_table(pa.table(columns), "a.parquet")
    found = report("check", "a.parquet", status=1)["problems"]
    assert [(p["position"], p["kind"], p["key"]) for p in found] == [
        (0, "not_finite", "score"),
        (1, "null", "x"),
        (1, "not_finite", "note"),
        (2, "null", "x"),
        (3, "not_finite", "x"),
    ]


def test_a_problem_names_its_own_table_file():
    for name, values in (("a", [1.0, 2.0]), ("b", [3.0, float("nan")])):
        pq.write_table(pa.table({"x": values}), f"{name}.parquet")
    assert problems("*.parquet", by="source") == [("not_finite", str(Path("b.parquet").absolute()))]


def test_a_damaged_row_group_spoils_only_its_rows():
    table = pa.table({"seq_tag": [f"t{n}" for n in range(3000)], "x": np.arange(3000.0)})
    pq.write_table(table, "a.parquet", row_group_size=1000, write_page_checksum=True)
    chunk = pq.read_metadata("a.parquet").row_group(1).column(1)
    content = bytearray(Path("a.parquet").read_bytes())
    content[chunk.data_page_offset - 100] ^= 0xFF
    Path("a.parquet").write_bytes(content)
    assert problems("a.parquet", by="position") == [("damaged", n) for n in range(1000, 2000)]


def test_every_bad_line():
    Path("a.jsonl").write_text('{"x": [1]}\n{"x": \n{"x": [2]}\n[\n{"x": [3]}\n')
    assert problems("a.jsonl", by="position") == [("damaged", 1), ("damaged", 3)]


@pytest.mark.parametrize("as_config", [False, True])
def test_files_that_do_not_open_leave_the_others_to_be_checked(as_config):
    samples = utterances()
    samples[1]["data"][0] = np.nan
    for name in "abc":
        write_hdf(f"{name}.hdf", samples)
    os.truncate("a.hdf", 0)
    os.truncate("c.hdf", 900)
    data = config_of(hdf_dataset("a.hdf", "b.hdf", "c.hdf")) if as_config else ["*.hdf"]
    found = sorted((source[-5:], kind) for kind, source in problems(*data, by="source"))
    assert found == [("a.hdf", "damaged"), ("b.hdf", "not_finite"), ("c.hdf", "damaged")]


@pytest.mark.parametrize("form", ["flags", "config", "wrapped"])
def test_a_join_with_missing_and_duplicate_tags(form):
    samples = utterances([4] * 12)
    samples[11]["classes"][0] = 9
    write_hdf("labels.hdf", [samples[9], *samples[7:], samples[8]])
    write_hdf("audio.hdf", [{key: own[key] for key in ("seq_tag", "data")} for own in samples])
    wrapped = {"class": "MultiProcDataset", "dataset": meta(), "num_workers": 1, "buffer_size": 1}
    flags = ["audio.hdf", "--join", "labels=labels.hdf"]
    data = flags if form == "flags" else config_of(meta() if form == "config" else wrapped)
    assert problems(*data) == [
        ("label", "utt-11"),
        ("duplicate_tag", "utt-9"),
        ("duplicate_tag", "utt-8"),
        *(("missing_tag", f"utt-{n}") for n in range(7)),
    ]


def test_a_join_needs_only_the_tags_that_are_selected():
    write_hdf("audio.hdf", utterances())
    write_hdf("labels.hdf", utterances()[:3])
    Path("tags.txt").write_text("utt-0\nutt-4\nutt-9\n")
    found = problems(*config_of(meta(seq_list_file="tags.txt")))
    assert [tag for _, tag in found] == ["utt-9", "utt-4", "utt-9"]
    Path("tags.txt").write_text("utt-0\nutt-2\n")
    filtered = meta(seq_order_control_dataset="audio")
    filtered["datasets"]["audio"]["seq_list_filter_file"] = "tags.txt"
    assert report("check", *config_of(filtered))["problems"] == []


@pytest.mark.parametrize("ordering", [None, "default", "reverse"])
def test_among_many_files_a_problem_names_its_own(ordering):
    samples = utterances([4] * 9)
    samples[2]["classes"][0], samples[3]["data"][0, 0], samples[8]["seq_tag"] = 7, np.nan, "utt-0"
    files = [write_hdf(f"{n}.hdf", samples[3 * n : 3 * n + 3]) for n in range(3)]
    if ordering:
        files = [*config_of(hdf_dataset(*files, seq_ordering=ordering)), "--epoch", 1]
    found = {p["kind"]: p for p in report("check", *files, status=1)["problems"]}
    assert found["label"]["source"].endswith("0.hdf")
    assert found["not_finite"]["source"].endswith("1.hdf")
    both = found["duplicate_tag"]["source"] + found["duplicate_tag"]["message"]
    assert "0.hdf" in both and "2.hdf" in both


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl", "config"])
def test_every_line_that_is_no_utf8_is_listed(name):
    content = b'{"t": "ok"}\n{"t": "\xff"}\n\n{"t": "\xc3\xa4"}\n{"t": "\xc3"}\n{"t": "\xe4"}'
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    lines = {"class": "LmDataset", "corpus_file": name, "orth_vocab": {"class": "Utf8ByteTargets"}}
    found = problems(*config_of(lines) if name == "config" else [name], by="message")
    assert [message.split(":")[0] for _, message in found] == ["line 2", "line 5", "line 6"]
