import logging
import os
import signal

import pytest

import returnn_bridge as rb
from tests.helpers import TIERS, Counting, all_tags, in_tier

ANY = [{}, {"num_workers": 2}, {"num_threads": 2}]


class Fragile:
    def __init__(self, bad, kills=False):
        self.bad, self.kills = bad, kills

    def __call__(self, sample):
        if sample["number"] in self.bad:
            if self.kills:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("the original cause")
        return sample


def until_it_fails(loader, error, match):
    head = []
    with pytest.raises(error, match=match) as caught:
        for batch in loader:
            head.append(batch)
    return head, caught.value


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("options", ANY, ids=str)
def test_an_exception_names_cause_and_tag_and_the_state_resumes(tier, options):
    def build(bad):
        return in_tier(tier, [1] * 200).map(Fragile(bad)).batch(4).collate()

    loader = rb.Loader(build({150}), **options)
    head, error = until_it_fails(loader, rb.DataError, "'t150'.*ZeroDivisionError: the original")
    assert isinstance(error.__cause__, ZeroDivisionError) and head
    resumed = rb.Loader(build(set()))
    resumed.load_state_dict(loader.state_dict())
    assert all_tags(head) + all_tags(resumed) == [f"t{number}" for number in range(200)]


def test_a_killed_worker_is_reported_and_the_state_resumes():
    def build(bad):
        return in_tier("planned", [1] * 40).map(Fragile(bad, kills=True)).batch(2)

    loader = rb.Loader(build({21}), num_workers=2)
    # torch raises from a signal handler, so the error can also surface in the loop's body.
    head, error = until_it_fails(loader, RuntimeError, "(?i)killed|exited")
    assert not isinstance(error, rb.Error) or "'t21'" in str(error)
    resumed = rb.Loader(build(set()))
    resumed.load_state_dict(loader.state_dict())
    assert all_tags(head) + all_tags(resumed) == [f"t{number}" for number in range(40)]


@pytest.mark.parametrize("options", ANY, ids=str)
def test_a_failing_stream_is_reported(options):
    def generate():
        yield from range(70)
        raise OSError("the disk went away")

    loader = rb.Loader(rb.pipe(generate).map(dict), **options)
    until_it_fails(loader, rb.DataError, "item 70.*OSError: the disk went away")


class Damaged(Counting):
    def __getitem__(self, position):
        if position in (3, 4, 5, 7):
            raise OSError("unreadable")
        return super().__getitem__(position)


@pytest.mark.parametrize("options", ANY, ids=str)
@pytest.mark.parametrize("batching", [{"max_seqs": 3}, {"max_padded": 3}])
def test_bad_sequences_are_skipped_counted_and_logged(options, batching, caplog):
    pipe = rb.pipe(Damaged([1] * 12)).map(Fragile({10})).batch(**batching).collate()
    loader = rb.Loader(pipe, on_error="skip", **options)
    with caplog.at_level(logging.WARNING):
        assert all_tags(loader) == [f"t{number}" for number in (0, 1, 2, 6, 8, 9, 11)]
    assert (loader.stats()["skipped"], loader.stats()["filtered"]) == (5, 0)
    assert "sequence 7" in caplog.text and "'t10'" in caplog.text
    with pytest.raises(TypeError, match="measured"):
        len(loader)


def test_skipping_has_a_limit():
    pipe = rb.pipe(Damaged([1] * 12), on_error="skip", max_errors=3)
    with pytest.raises(rb.DataError, match="max_errors=3.*sequence 7"):
        list(pipe)


def test_a_run_that_failed_can_go_on_with_skipping():
    pipe = rb.pipe(Damaged([1] * 9)).batch(2)
    loader = rb.Loader(pipe)
    head, _ = until_it_fails(loader, rb.DataError, "sequence 3")
    resumed = rb.Loader(pipe, on_error="skip")
    resumed.load_state_dict(loader.state_dict())
    assert all_tags(head) + all_tags(resumed) == ["t0", "t1", "t2", "t6", "t8"]
