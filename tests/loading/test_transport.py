"""Batches of megabytes point into the files that brought them, which are used again."""

import multiprocessing

import numpy as np
import psutil

import returnn_bridge as rb


def large(sample):
    size = (2 << 20) + 4099 * (sample["data"] % 3 + 1)
    return {"odd": np.full(size, sample["data"], np.uint8), "wide": np.full(5000, sample["data"])}


def is_whole(batch, number):
    return bool((batch["odd"] == number).all() and (batch["wide"] == number).all())


def loader(count):
    pipe = rb.pipe([{"data": n} for n in range(count)]).map(large).batch(1).collate()
    return rb.Loader(pipe, num_workers=1, multiprocessing_context="fork")


def test_kept_batches_and_views_stay_as_they_are_and_hold_few_descriptors():
    before, kept = psutil.Process().num_fds(), {}
    for number, batch in enumerate(loader(22)):
        assert is_whole(batch, number) and batch["wide"].data_ptr() % 8 == 0
        if number % 4 == 0:
            kept[number] = {"odd": batch["odd"][0, -9:], "wide": batch["wide"].numpy()}
        else:
            batch["odd"] += 1
    assert all(is_whole(batch, number) for number, batch in kept.items())
    assert psutil.Process().num_fds() <= before + 8


def test_a_forked_process_keeps_its_batch_after_the_parent_has_let_go():
    context, batches = multiprocessing.get_context("fork"), iter(loader(14))
    batch, finished = next(batches), context.Event()

    def check():
        finished.wait()
        raise SystemExit(0 if is_whole(batch, 0) else 1)

    child = context.Process(target=check)
    child.start()
    batch = None
    count = sum(1 for _ in batches)
    finished.set()
    child.join()
    assert (count, child.exitcode) == (13, 0)
