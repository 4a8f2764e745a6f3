"""Whatever a function computes from symbols holds for every set of sizes that passes its guards."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from mnnconv.ir import symbolic
from mnnconv.ir.tape import Tape
from mnnconv.runtime.binding import Binder


def recorded(function, *sizes):
    """A function from other sizes to the result, or to None where a guard fails."""
    tape = Tape()
    result = function(*(tape.input(0, axis, n) for axis, n in enumerate(sizes)))
    binder = Binder(tape)
    return lambda *others: (binding := binder.bind((others,))) and binding((result,))


OPERATIONS = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "mul", "floordiv", "mod", "eq", "ne", "lt", "ge")),
    *(getattr(symbolic, name) for name in ("minimum", "maximum", "ceil_div", "round_up")),
    lambda a, b: symbolic.if_less(a, b, a - 1, 2 * b),
    lambda a, b: symbolic.apply(math.gcd, a, b),
    lambda a, b: abs(-a) if b else divmod(7, a)[1],
    min,
]


@pytest.mark.parametrize("seed", range(4))
def test_random_arithmetic(seed):
    served = 0
    for case in range(100 * seed, 100 * seed + 100):

        def function(*sizes, case=case):
            rng, values = random.Random(case), [*sizes, *sizes, 2, -3, 12, 0]
            for _ in range(6):
                values.append(rng.choice(OPERATIONS)(rng.choice(values[-3:] + list(sizes)), rng.choice(values)))
            return tuple(values)

        try:
            replay = recorded(function, 6, 4)
        except ZeroDivisionError:
            continue
        assert replay(6, 4) == (function(6, 4),)
        for sizes in itertools.product(range(-2, 9), repeat=2):
            if result := replay(*sizes):
                assert result == (function(*sizes),)
                served += 1
    assert served > 2000


def test_constants_that_cancel_give_the_same_symbol():
    n = Tape().input(0, 0, 10)
    assert (n + 2 - 3) // 1 + 1 is n
    assert 2 * (n + 3) - 6 is 2 * n
    assert type((n + 5) - (n + 1)) is int


def test_a_comparison_that_was_first_made_unguarded_is_guarded_later():
    def function(n):
        with symbolic.unguarded():
            assert n < 8
        return n < 8

    replay = recorded(function, 5)
    assert (replay(7), replay(8)) == ((True,), None)


@pytest.mark.parametrize("step", [1, 3, -1, -2])
@pytest.mark.parametrize(("start", "end"), [(1, 4), (-3, 9), (9, -9), (0, -1)])
def test_slices(start, end, step):
    replay = recorded(lambda *bounds: symbolic.slice_range(*bounds, step), 5, start, end)
    signed = [range(-8, 0) if bound < 0 else range(1, 8) if bound else [0] for bound in (start, end)]
    for size, first, last in itertools.product(range(7), *signed):
        kept = range(size)[first:last:step]
        assert replay(size, first, last) == ((kept.start, len(kept)),)


@pytest.mark.parametrize(
    "use",
    [
        int,
        float,
        hash,
        range,
        np.zeros,
        math.sqrt,
        lambda n: n / 2,
        lambda n: n * 0.5,
        lambda n: n < 7.5,
        lambda n: {n},
    ],
)
def test_any_other_use_pins_the_size(use):
    replay = recorded(lambda n: use(n) is None, 6)
    assert (replay(6), replay(7)) == ((False,), None)


@pytest.mark.parametrize("make", [np.arange, np.asarray, lambda n: np.array([n, 2]), lambda n: np.full(2, n)])
def test_numpy_gets_plain_integers(make):
    replay = recorded(lambda n: make(n).tobytes(), 6)
    assert (replay(6), replay(7)) == ((make(6).tobytes(),), None)


def test_equal_products_need_no_guard():
    tape = Tape()
    a, b = tape.input(0, 0, 5), tape.input(0, 1, 7)
    assert (a * 4) * (b * 3) // 6 == b * a + a * b
    assert len(tape.instructions) == 2


def test_choices_for_speed_hold_until_they_are_far_off():
    replay = recorded(lambda n: symbolic.roughly_less(n, 10), 5)
    assert [replay(n) for n in (1, 39, 40)] == [(True,), (True,), None]
    replay = recorded(lambda n: symbolic.worth_from(n, 10), 12)
    assert [replay(n) for n in (9, 10, 999)] == [None, (True,), (True,)]


def test_overflow_fails_like_a_guard():
    replay = recorded(lambda n: n * n * n + 1, 3)
    assert (replay(1 << 20), replay(1 << 21)) == (((1 << 60) + 1,), None)


def test_a_finished_tape_refuses_its_symbols():
    tape = Tape()
    n = tape.input(0, 0, 5)
    tape.close()
    for use in (int, bool, lambda n: n + 1):
        with pytest.raises(RuntimeError, match="after its plan was finished"):
            use(n)
