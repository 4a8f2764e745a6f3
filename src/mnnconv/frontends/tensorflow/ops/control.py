"""Calls and conditionals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mnnconv.frontends.tensorflow.nodes import Function
from mnnconv.frontends.tensorflow.ops.lists import TensorList
from mnnconv.frontends.tensorflow.reachability import Step
from mnnconv.frontends.tensorflow.scope import Blocked, Scope, failure_among, raise_if_failed
from mnnconv.frontends.tensorflow.table import plain, translates
from mnnconv.ir import BOOL, Const, Value, as_value, branch, build, ops


def to_tensor(x: Any) -> Value:
    """What stands for `x` as it enters or leaves a subgraph."""
    return x.dense() if isinstance(x, TensorList) else plain(x)


def from_tensor(tensor: Value, like: Any) -> Any:
    return like.holding(tensor) if isinstance(like, TensorList) else tensor


def shaped_like(x: Any, example: Any) -> Any:
    """A blank list takes the shape of its items from the same list in another branch or iteration."""
    if isinstance(x, TensorList) and x.blank and isinstance(example, TensorList) and not example.blank:
        return x.shaped(example.dense().dims()[1:])
    return x


@translates("ToBool")
def truth(x: Value) -> Value:
    """As in Python: a scalar is true unless it is zero, any other tensor unless it is empty."""
    return x.astype(BOOL) if x.rank == 0 else ops.Binary("gt")(as_value(build.volume(x.dims())), 0)


@translates("IdentityN")
def identities(*values: Any) -> Sequence[Any]:
    return values


@translates("PartitionedCall", "StatefulPartitionedCall", ignores=["config", "config_proto", "executor_type"])
def call(*arguments: Any, f: Function, scope: Scope, step: Step) -> dict[int, Any]:
    return scope.call(f, arguments, step.wanted)


@translates("If", "StatelessIf", ignores=["output_shapes"])
def conditional(
    condition: Any, *arguments: Any, then_branch: Function, else_branch: Function, scope: Scope, step: Step
) -> dict[int, Any]:
    test = failure_among([condition]) or truth(plain(condition))
    return _choose([test], [then_branch, else_branch], arguments, scope, sorted(step.wanted))


@translates("Case", "StatelessCase", ignores=["output_shapes"])
def case(index: Any, *arguments: Any, branches: Sequence[Function], scope: Scope, step: Step) -> dict[int, Any]:
    """An index out of range takes the last branch."""
    tests = [failure_among([index]) or ops.Binary("eq")(plain(index), i) for i in range(len(branches) - 1)]
    return _choose(tests, branches, arguments, scope, sorted(step.wanted))


def _choose(
    tests: Sequence[Any], branches: Sequence[Function], arguments: Sequence[Any], scope: Scope, wanted: list[int]
) -> dict[int, Any]:
    """The first branch whose test holds, or else the last. One that a constant rules out is not even looked at."""
    if not tests or (isinstance(tests[0], Const) and tests[0].array):
        return scope.call(branches[0], arguments, wanted)
    if isinstance(tests[0], Const):
        return _choose(tests[1:], branches[1:], arguments, scope, wanted)

    def trial_run() -> list[dict[int, Any]]:
        return [scope.call(function, arguments, wanted) for function in branches]

    blanks = any(isinstance(x, TensorList) and x.blank for x in arguments)
    trial_results = trial_run() if blanks else []
    sides: list[dict[int, Any]] = []

    def tensors(results: dict[int, Any]) -> list[Value]:
        raise_if_failed(results.values())
        for example in trial_results:
            results = {i: shaped_like(x, example[i]) for i, x in results.items()}
        sides.append(results)
        return [to_tensor(results[i]) for i in wanted]

    try:
        raise_if_failed(tests)
        outputs = branch(
            tests[0],
            lambda: tensors(scope.call(branches[0], arguments, wanted)),
            lambda: tensors(_choose(tests[1:], branches[1:], arguments, scope, wanted)),
        )
    except Blocked:  # gather the problems of every branch
        return dict.fromkeys(wanted, failure_among([*tests, *(x for side in trial_run() for x in side.values())]))
    return {i: from_tensor(y, sides[0][i]) for i, y in zip(wanted, outputs, strict=True)}
