"""Whatever is given as a state, the loader refuses it or goes on rightly."""

import functools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import returnn_bridge as rb
from tests.helpers import TIERS, all_tags, in_tier

JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "own", "plan"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("own"), inner),
    max_leaves=4,
)


@functools.cache
def saved(tier):
    pipe = in_tier(tier, [2] * 9).batch(2)
    loader = rb.Loader(pipe)
    batches = iter(loader)
    next(batches), next(batches)
    return pipe, json.dumps(loader.state_dict())


def is_refused(tier, state):
    loader = rb.Loader(saved(tier)[0])
    try:
        loader.load_state_dict(state)
        rest = all_tags(loader)
    except rb.Error:
        return True
    assert rest == [f"t{number}" for number in range(4, 9)]
    return False


def places(value):
    """Every container and key within a state."""
    for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(entry, list):
            yield from places(entry)


@settings(max_examples=150)
@given(tier=st.sampled_from(TIERS), junk=JUNK, removes=st.booleans(), place=st.integers(0, 99))
def test_any_entry_replaced_or_removed(tier, junk, removes, place):
    state = json.loads(saved(tier)[1])
    found = list(places(state))
    holder, key = found[place % len(found)]
    if removes:
        del holder[key]
    else:
        holder[key] = junk
    is_refused(tier, state)


@pytest.mark.parametrize("tier", TIERS)
def test_every_flipped_bit_that_leaves_json(tier):
    text = saved(tier)[1]
    assert not is_refused(tier, json.loads(text))
    for at, character in enumerate(text):
        try:
            state = json.loads(text[:at] + chr(ord(character) ^ 1) + text[at + 1 :])
        except ValueError:
            continue
        assert is_refused(tier, state)


def test_huge_deep_and_foreign_values():
    deep = functools.reduce(lambda inner, _: [inner, 0], range(5000), [])
    endless = []
    endless += [endless, endless]
    state = json.loads(saved("measured")[1])
    for junk in (deep, endless, 10**5000, [10**5000, 0], [0] * 10**5, np.arange(3), b"x", object()):
        assert is_refused("measured", junk)
        assert all(is_refused("measured", {**state, key: junk}) for key in state)
