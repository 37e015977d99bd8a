"""inspect and dump, and how data is named."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli.helpers import (
    LABELS,
    error_of,
    json_lines,
    report,
    run,
    utterances,
    write_hdf,
    write_oggzip,
)

NASTY = "[red]x[/] [/nope] :smile: $a_$ \x1b[2J\r\x07\u202e\nz"
SHOWN = r"[red]x[/] [/nope] :smile: $a_$ \x1b[2J\r\x07\u202e\nz"


def tags(*arguments):
    return [sample["seq_tag"] for sample in json_lines("dump", *arguments)]


def test_inspect_tells_format_size_fields_and_lengths(hdf):
    found = report("inspect", hdf)
    assert (found["format"], found["sequences"], found["files"]) == ("hdf", 6, 1)
    assert found["bytes"] == os.path.getsize(hdf)
    data, classes = found["fields"]["data"], found["fields"]["classes"]
    assert (data["dtype"], data["shape"], data["classes"]) == ("float32", [None, 2], None)
    assert (classes["classes"], classes["labels"]) == (5, LABELS)
    lengths = data["lengths"]
    assert [lengths[name] for name in ("min", "median", "max", "total")] == [1, 4, 13, 32]
    filled = [
        (run["min"], run["max"], run["count"]) for run in lengths["histogram"] if run["count"]
    ]
    assert filled == [(0, 1, 1), (2, 3, 2), (4, 5, 1), (8, 9, 1), (12, 13, 1)]


def test_inspect_measures_a_spread_sample_where_it_must_read():
    Path("lines.txt").write_text("".join("x" * n + "\n" for n in range(1, 101)))
    lengths = report("inspect", "lines.txt", "--sample", 4)["fields"]["data"]["lengths"]
    assert (lengths["sequences"], lengths["total"]) == (4, 1 + 26 + 51 + 76)
    assert "in characters, from 4 sequences" in run("inspect", "lines.txt", "--sample", 4).stdout


def test_globs_lists_and_source_options():
    for name in ("a", "b"):
        write_hdf(f"{name}.hdf", utterances())
    assert report("inspect", "*.hdf")["files"] == 2
    both = report("inspect", "a.hdf", "b.hdf", "--column", "classes")
    assert (both["sequences"], list(both["fields"])) == (12, ["classes"])
    assert list(report("inspect", "a.hdf", "-O", 'columns=["data"]')["fields"]) == ["data"]
    np.array([5, 6, 0, 7, 0], np.uint16).tofile("tokens.bin")
    documents = json_lines("dump", "tokens.bin", "-O", "dtype=uint16", "-O", "eos=0")
    assert [sample["data"] for sample in documents] == [[5, 6, 0], [7, 0]]
    Path("words.hdf").write_text("b a\n")
    Path("words.vocab").write_text("{'<unk>': 0, 'a': 1, 'b': 2}")
    assert report("dump", "words.hdf", "--format", "text", "--vocab", "words.vocab")["data"] == [
        2,
        1,
    ]


def test_joins_match_by_tag(hdf):
    table = {"id": [f"utt-{n}" for n in range(6)][::-1], "speaker": list("fedcba")}
    pq.write_table(pa.table(table), "who.parquet")
    sample = report("dump", hdf, "--join", "who=who.parquet", "-O", "who.tag_column=id", "-p", 1)
    assert (list(sample), sample["who"]) == (["seq_tag", "data", "classes", "who"], "b")
    assert "old_classes" in report("inspect", hdf, "--join", f"old={hdf}")["fields"]


def test_dump_picks_by_position_and_tag(hdf):
    assert tags(hdf) == [f"utt-{n}" for n in range(6)]
    assert tags(hdf, "-p", -1, "-p", "1:3", "-t", "utt-0") == ["utt-5", "utt-1", "utt-2", "utt-0"]
    assert tags(hdf, "-p", "3:", "-n", 2) == ["utt-3", "utt-4"]
    assert tags(hdf, hdf, "-t", "utt-4") == ["utt-4", "utt-4"]
    found = report("dump", hdf, "-t", "utt-2", "--key", "classes")
    assert found == {"seq_tag": "utt-2", "classes": [2, 3, 4, 0]}
    assert "labels: b [red] ä <s>" in run("dump", hdf, "-t", "utt-2").stdout
    exact = np.array(report("dump", hdf, "-p", 4)["data"], np.float32)
    np.testing.assert_array_equal(exact, utterances()[4]["data"])


def test_dump_shortens_unless_told_not_to():
    np.save("long.npy", np.arange(5000)[None])
    assert "2500" not in run("dump", "long.npy").stdout
    assert "2500" in run("dump", "long.npy", "--full").stdout


def test_dump_shows_what_precedes_a_bad_sequence():
    write_oggzip(Path("a.zip"), contents={2: b"noise"})
    assert len(json_lines("dump", "a.zip", status=1)) == 2


def test_json_is_strict_for_any_value():
    columns = {
        "numbers": pa.array([[float("nan"), float("-inf"), 1.5]], pa.list_(pa.float32())),
        "nested": [{"x": float("inf"), "y": None}],
        "raw": [b"\xff\0"],
        "text": [NASTY],
    }
    pq.write_table(pa.table(columns), "odd.parquet")
    sample = report("dump", "odd.parquet")
    assert sample["numbers"] == ["NaN", "-Infinity", 1.5]
    assert sample["nested"] == {"x": "Infinity", "y": None}
    assert (sample["raw"], sample["text"]) == ({"base64": "/wA="}, NASTY)
    np.save("complex.npy", np.array([complex(1, np.nan)]))
    assert report("dump", "complex.npy")["data"] == {"real": 1, "imag": "NaN"}


@pytest.mark.parametrize(
    ("command", "status"), [("inspect", 0), ("dump", 0), ("check", 1), ("plan", 0)]
)
def test_text_from_the_data_stays_text(command, status):
    name = NASTY.replace("/", "|") + ".parquet"
    pq.write_table(pa.table({"seq_tag": [NASTY], NASTY: [[float("nan")]]}), name)
    shown = run(command, name, status=status).stdout
    assert command == "dump" or SHOWN.replace("/", "|") in shown
    assert command == "plan" or SHOWN in shown
    assert shown.replace("\n", "").isprintable()
    assert SHOWN.split("\\n")[0] in error_of(command, NASTY)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("inspect nothing.hdf", 1, "nothing.hdf: no such file"),
        ("inspect *.npy", 1, "no file matches"),
        ("inspect", 2, "name the data"),
        ("inspekt train.hdf", 2, "No such command"),
        ("--colour", 2, "No such option"),
        ("inspect train.hdf --format hfd", 1, "did you mean 'hdf'"),
        ("inspect train.hdf -O colums=data", 1, "did you mean 'columns'"),
        ("inspect train.hdf -O columns", 2, "NAME=VALUE"),
        ("inspect train.hdf -O columns=[data]", 2, "quote its strings"),
        ("inspect train.hdf -O columns=data --column data", 2, "twice"),
        ("inspect train.hdf -O who.columns=a", 2, "--join who=PATH"),
        ("inspect train.hdf --join data=train.hdf", 2, "name of its own"),
        ("inspect train.hdf --dataset dev", 2, "--config"),
        ("inspect train.hdf --config a.py", 2, "--config"),
        ("dump train.hdf -p 6", 1, "no position 6 in 6 sequences"),
        ("dump train.hdf -p x", 2, "neither a position"),
        ("dump train.hdf -t utt", 1, "the first is 'utt-0'"),
        ("dump train.hdf --key clases", 1, "did you mean 'classes'"),
        ("check train.hdf --classes dat=3", 1, "did you mean 'data'"),
        ("check train.hdf --classes data=3", 1, "whole numbers"),
        ("check train.hdf --classes classes=0", 2, "KEY=N"),
        ("plan train.hdf --max-padded 0", 2, "neither a number"),
        ("plan train.hdf --max-padded dat=9", 1, "did you mean 'data'"),
        ("plan train.hdf --order laplas", 1, "did you mean 'laplace'"),
        ("plan train.hdf --order config", 1, "needs --config"),
        ("plan train.hdf --plot a.gif", 1, ".png"),
        ("convert train.hdf a.csv", 1, ".parquet"),
        ("convert train.hdf a.npz --codec flac", 2, "no effect"),
        ("convert train.hdf a.npz --key x=data --key x=classes", 1, "name of its own"),
        ("bench train.hdf --seconds nan", 2, "--seconds"),
    ],
)
def test_errors_are_one_line(hdf, arguments, status, message):
    assert message in error_of(*arguments.split(), status=status)


@pytest.mark.parametrize("command", ["inspect", "dump", "check"])
def test_data_without_sequences(command):
    pq.write_table(pa.table({"x": pa.array([], pa.list_(pa.int32()))}), "none.parquet")
    run(command, "none.parquet")
    found = json_lines(command, "none.parquet")
    assert [own["sequences"] for own in found] == [0] * (command != "dump")
    assert "no sequences" in error_of("plan", "none.parquet")


def test_progress_goes_to_standard_error_and_only_on_request(hdf):
    quiet, shown = run("check", hdf), run("check", hdf, "--progress")
    assert (quiet.stderr, quiet.stdout) == ("", shown.stdout)
    assert "Checking" in shown.stderr and "6/6" in shown.stderr


def test_real_files(real_data):
    folder = real_data / "fsdd_returnn"
    for name, format in [
        ("logmel.hdf", "hdf"),
        ("logmel.cache", "sprint"),
        ("digits.zip", "oggzip"),
    ]:
        found = report("inspect", folder / name)
        assert (found["format"], found["fields"]["data"]["lengths"]["sequences"]) == (format, 120)
        assert report("check", folder / name) == {"sequences": 120, "counts": {}, "problems": []}


def test_a_limit_of_any_size(hdf):
    assert len(json_lines("dump", hdf, "-n", 10**30)) == 6
    assert json_lines("dump", hdf, "-n", 0) == []
