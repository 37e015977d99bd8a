import logging
import multiprocessing
import os
import signal
import threading

import pytest
import torch

import returnn_bridge as rb
from tests.helpers import TIERS, Counting, all_tags, in_tier, tags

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
    head, _ = until_it_fails(loader, rb.Error, "killed by signal 9.*sequence 't21'")
    resumed = rb.Loader(build(set()))
    resumed.load_state_dict(loader.state_dict())
    assert all_tags(head) + all_tags(resumed) == [f"t{number}" for number in range(40)]


@pytest.mark.parametrize("options", ANY, ids=str)
def test_a_failing_stream_is_reported(options):
    def generate():
        yield from range(70)
        raise OSError("the disk went away")

    loader = rb.Loader(rb.pipe(generate).map(dict), **options)
    others = set(multiprocessing.active_children())
    head, _ = until_it_fails(loader, rb.DataError, "item 70.*OSError: the disk went away")
    assert len(head) == 64 and set(multiprocessing.active_children()) <= others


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


class Deadly(Counting):
    def __getitem__(self, position):
        if position == 5:
            os._exit(3)
        return super().__getitem__(position)

    def tags(self, index=None):
        return index.astype(str)


def test_a_worker_that_dies_while_reading_names_its_batch():
    loader = rb.Loader(rb.pipe(Deadly([1] * 9)).batch(2), num_workers=2)
    until_it_fails(loader, rb.Error, r"exited with status 3 while reading .*\['4', '5'\]")


def end_workers(others):
    for worker in set(multiprocessing.active_children()) - others:
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)


def test_a_death_never_interrupts_the_training_step_or_spoils_the_next_pass():
    others = set(multiprocessing.active_children())
    pipe = in_tier("planned", [1] * 40).batch(2)
    with rb.Loader(pipe, num_workers=1, persistent_workers=True) as loader:
        batches = iter(loader)
        next(batches)
        end_workers(others)
        with pytest.raises(rb.Error, match="killed by signal 9"):
            next(batches)
        assert len(list(loader)) == 20
        end_workers(others)
        assert len(list(loader)) == 20


def test_a_batch_that_did_not_reach_the_device_is_not_counted():
    class Stuck(torch.Tensor):
        def to(self, device):
            raise MemoryError

    pipe = in_tier("planned", [1] * 4).batch(1)
    pipe = pipe.map(lambda batch: torch.ones(1).as_subclass(Stuck) if batch[0]["number"] else batch)
    loader = rb.Loader(pipe, device="meta")
    head, _ = until_it_fails(loader, MemoryError, None)
    assert loader.state_dict()["steps"] == len(head) == 1


@pytest.mark.parametrize("tier", TIERS)
def test_a_bad_view_takes_the_other_views_with_it(tier):
    def check(view):
        return Fragile({2} if view["view_idx"] else ())(view)

    loader = rb.Loader(in_tier(tier, [1] * 5).views(2).map(check).batch(4), on_error="skip")
    batches = [tags(batch) for batch in loader]
    assert all(batch[::2] == batch[1::2] for batch in batches)
    assert sum(batches, [])[::2] == ["t0", "t1", "t3", "t4"]
    assert (loader.stats()["skipped"], loader.stats()["filtered"]) == (1, 1)


def test_a_pass_waits_for_the_reader_of_one_that_was_left():
    events, is_reading, may_go_on = [], threading.Event(), threading.Event()

    def generate(epoch):
        yield from range(70)
        if epoch == 1:
            is_reading.set()
            may_go_on.wait()
            events.append("read")

    loader = rb.Loader(rb.pipe(generate).on_epoch(events.append), num_threads=1)
    for _ in loader:
        is_reading.wait()
        break
    threading.Timer(0.1, may_go_on.set).start()
    assert len(list(loader)) == 70 and events == [1, "read", 2]


def test_a_stage_that_cannot_run_on_planned_batches_is_not_left_out():
    class Longest(rb.Stage):
        takes_batches = True

        def apply(self, plan, context):
            return plan

    with pytest.raises(rb.ConfigError, match="batches are cut before reading"):
        list(in_tier("planned", [1] * 4).map(dict).batch(2).then(Longest()))
