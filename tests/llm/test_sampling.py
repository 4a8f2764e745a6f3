"""The chances of the next token."""

import numpy as np
import pytest

import mnnconv
from mnnconv.llm.sampling import Sampling, unapplied_keys

CHANCES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 9}, CHANCES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
        ({"repetition_penalty": 2}, [0.1, 0.4**2, 0.05, 0.25, 0.2]),
    ],
    ids=str,
)
def test_tokens_come_with_their_chances(options, weights):
    sampling, random = Sampling(**options), np.random.default_rng(0)
    chosen = [sampling.choose(np.log(CHANCES, dtype=np.float32), [1, 1], random) for _ in range(1500)]
    shares = np.bincount(chosen, minlength=5) / len(chosen)
    np.testing.assert_array_equal(shares > 0, np.array(weights) > 0)
    np.testing.assert_allclose(shares, weights / np.sum(weights), atol=0.04)


def test_a_penalty_lowers_a_positive_logit_too():
    greedy = Sampling(temperature=0, repetition_penalty=2)
    assert greedy.choose(np.array([3, 2], np.float32), [0], np.random.default_rng(0)) == 1


def test_top_p_keeps_enough_of_equal_tokens():
    ids, _ = Sampling(top_p=0.495).candidates(np.zeros(100, np.float32))
    assert len(ids) == 50


def test_a_folder_may_name_greedy_among_its_samplers():
    config = {"sampler_type": "mixed", "mixed_samplers": ["penalty", "greedy"], "penalty": 1.1}
    assert Sampling.of(config, {"top_k": None}) == Sampling(temperature=0, repetition_penalty=1.1)


def test_samplers_that_we_lack_are_named_if_they_would_act():
    assert unapplied_keys({"tfs_z": 1.0, "typical": 0.95, "presence_penalty": 0.0, "top_k": 40}) == ["typical"]


def test_logits_that_are_not_numbers_give_no_token():
    with pytest.raises(mnnconv.InvalidModelError, match="not finite"):
        Sampling(temperature=0).choose(np.array([1, np.nan], np.float32), [0], np.random.default_rng(0))
