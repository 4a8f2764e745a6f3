"""Conditionals, loops, lists and calls, in the forms of both TF 1 and TF 2."""

import pytest
import tensorflow as tf
from tensorflow.python.framework import function

from mnnconv.errors import UnsupportedError
from mnnconv.ir import Const, ops
from tests.frontends.tensorflow.nets import kinds, raw, v1


def loops_of(graph):
    return [node for node in graph.nodes if isinstance(node.op, ops.Loop)]


def test_conditionals(flow):
    x, p, q = flow.floats(2, 3), flow.given(True), flow.given(False)
    doubled = x * 2
    first = tf.cond(p, lambda: (doubled + 1, x[:1], tf.constant(3)), lambda: (tf.tanh(x), doubled, tf.constant(4)))
    nested = tf.cond(
        p, lambda: tf.cond(q, lambda: x + 1, lambda: x - doubled), lambda: tf.cond(p, lambda: x, lambda: -x)
    )
    flow.expect(first, nested, tf.cond(p, lambda: first[0] * 3, lambda: first[0]))
    flow.expect(tf.case([(q, lambda: x), (p, lambda: x * x)], default=lambda: doubled))
    flow.check({p: False}, {q: True})


def test_the_results_of_a_conditional_share_its_work(flow):
    x = flow.floats(2, 3)

    def then():
        shared = tf.tanh(x)
        return shared + 1, shared * 2

    flow.expect(tf.cond(flow.given(True), then, lambda: (x, x)))
    assert sorted(kinds(flow.load())) == ["Binary", "Binary", "If", "Unary"]


def test_a_branch_that_a_constant_rules_out_may_hold_anything(flow):
    x, training = flow.floats(2, 2), v1.placeholder_with_default(False, ())
    unsupported = tf.linalg.inv(x)
    flow.expect(tf.cond(training, lambda: unsupported + tf.random.normal([2]), lambda: x + 1))
    assert kinds(flow.load()) == ["Binary"]
    flow.check()


def test_cases(static):
    x, index = static.floats(3), static.given(0)
    static.expect(tf.switch_case(index, [lambda: x + 1, lambda: x * 2, lambda: -x]))
    static.check({index: 1}, {index: 2}, {index: 7}, {index: -1})


def test_loops(flow):
    x, n = flow.floats(2, 3, low=0.5), flow.given(4)
    flow.expect(tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * x + tf.cast(i, tf.float32)), (1, x)))
    flow.expect(tf.while_loop(lambda y: tf.reduce_sum(y) < 100, lambda y: [y * 2], [x], maximum_iterations=n))
    flow.expect(tf.while_loop(lambda i, a, b: i > 0, lambda i, a, b: (i - 1, b, a + b), (n, 0, 1))[1])
    flow.expect(tf.while_loop(lambda done, y: ~done, lambda done, y: (y > 20, y * 3), (n < 1, 1))[1])
    invariants = [tf.TensorShape([None, 3])]
    flow.expect(tf.while_loop(lambda y: tf.shape(y)[0] < n + 3, lambda y: [tf.concat([y, x], 0)], [x], invariants))
    flow.check({n: 0}, {n: 9})


def test_nesting(flow):
    x, n, p = flow.floats(3), flow.given(3), flow.given(True)

    def repeat(count, step, start):
        return tf.while_loop(lambda i, y: i < count, lambda i, y: (i + 1, step(i, y)), (0, start))[1]

    flow.expect(repeat(n, lambda i, y: repeat(i + 1, lambda j, z: z * 0.5 + x, y), x))
    flow.expect(repeat(n, lambda i, y: tf.cond(tf.equal(i % 2, 0), lambda: y + x, lambda: y * 2), x))
    flow.expect(tf.cond(p, lambda: repeat(n, lambda i, y: y + x, x), lambda: -x))
    flow.check({n: 4, p: False})


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scan_is_a_counted_loop_that_stacks(flow, dynamic):
    flow.dynamic = dynamic
    x, w = flow.floats(5, 2, 3), flow.weights(3, 3)
    flow.expect(tf.scan(lambda h, row: tf.sin(h @ w + row), x, tf.zeros_like(x[0])))
    graph = flow.load()
    (loop,) = loops_of(graph)
    assert loop.op.carried == 1
    assert graph.results == (loop.outputs[1],)
    assert isinstance(loop.op.body.results[0], Const)
    assert kinds(loop.op.body) == ["MatMul", "Gather", "Binary", "Unary"]
    flow.check(*[{x: flow.weights(3, 4, 3)}] * dynamic)


def test_functional_loops(flow):
    flow.dynamic = True
    x = flow.floats(4, 2, 3)
    flow.expect(tf.map_fn(lambda row: row * tf.reduce_max(row), x), tf.foldr(lambda a, b: a * 0.5 + b, x))
    flow.expect(tf.scan(tf.add, x), tf.scan(tf.subtract, x, x[0], reverse=True))
    flow.expect(tf.map_fn(lambda rows: tf.map_fn(tf.cumsum, rows), x))
    flow.check({x: flow.weights(2, 5, 3)})


def test_tensor_arrays_outside_loops(flow):
    x, i = flow.floats(4, 3), flow.given(2)
    written = tf.TensorArray(tf.float32, 3, clear_after_read=False).write(2, x[0]).write(0, x[1]).write(1, x[2])
    flow.expect(written.stack(), written.read(1), written.read(i), written.gather([2, 0]), written.size())
    flow.expect(tf.TensorArray(tf.float32, 4).unstack(x).gather(flow.given([3, 1])))
    flow.expect(tf.TensorArray(tf.float32, 4).scatter(flow.given([3, 1, 0, 2]), x).concat())
    flow.expect(tf.TensorArray(tf.float32, 0, dynamic_size=True).write(0, x[0]).write(1, x[3]).stack())
    flow.expect(tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, x[:1]).write(1, x).concat())
    flow.expect(tf.TensorArray(tf.float32, 2, infer_shape=False).split(x, [1, 3]).read(1))
    flow.check({i: 0})


def test_tensor_arrays_inside_loops(flow):
    x, n = flow.floats(6, 3), flow.given(4)

    def fill(array, write, start=0):
        return tf.while_loop(lambda i, a: i < n, lambda i, a: (i + 1, write(i, a)), (start, array))[1]

    def growing(**options):
        return tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False, **options)

    flow.expect(fill(growing(), lambda i, a: a.write(i, x[i] * 2)).stack())
    flow.expect(fill(growing(infer_shape=False), lambda i, a: a.write(i, x[: i + 1])).concat())
    flow.expect(fill(growing().write(0, x[0]), lambda i, a: a.write(i, a.read(i - 1) + x[i]), 1).stack())
    flow.expect(fill(tf.TensorArray(tf.float32, 6, element_shape=[3]), lambda i, a: a.write(i, x[i])).stack())
    flow.expect(fill(tf.TensorArray(tf.float32, n), lambda i, a: a.write(n - 1 - i, x[i])).stack())
    flow.check({n: 2}, {n: 6})


def test_lists(static):
    x, n = static.floats(4, 3), static.given(3)
    floats = {"element_dtype": tf.float32}

    def stacked(handle):
        return raw.TensorListStack(input_handle=handle, element_shape=[3], **floats)

    def push(i, handle):
        return i + 1, raw.TensorListPushBack(input_handle=handle, tensor=x[i])

    def keep_even(i, array):
        return i + 1, tf.cond(tf.equal(i % 2, 0), lambda: array.write(i, x[i]), lambda: array)

    empty, whole = (
        raw.EmptyTensorList(element_shape=-1, max_num_elements=-1, **floats),
        raw.TensorListFromTensor(tensor=x, element_shape=[3]),
    )
    static.expect([stacked(tf.while_loop(lambda i, _: i < n, push, (0, start))[1]) for start in (empty, whole)])
    static.expect(tf.while_loop(lambda i, _: i < n, keep_even, (0, tf.TensorArray(tf.float32, 4)))[1].stack())
    rest, last = raw.TensorListPopBack(input_handle=push(1, whole)[1], element_shape=[3], **floats)
    static.expect(stacked(rest), last, stacked(push(2, push(0, empty)[1])[1]))
    static.expect([stacked(raw.TensorListResize(input_handle=whole, size=size)) for size in (2, 6)])
    static.expect(stacked(raw.TensorListScatterV2(tensor=x, indices=[4, 0, 1, 2], element_shape=[3], num_elements=6)))
    static.expect(raw.TensorListConcat(input_handle=whole, element_shape=[3], **floats))
    static.check({n: 1})


def test_calls(static):
    @tf.function(autograph=False)
    def inner(x, unused):
        values, indices = tf.math.top_k(x, 2)
        tf.debugging.assert_positive(tf.size(x), "an assertion, with its strings")
        return indices, tf.linalg.inv(unused), tf.split(values, 2, -1)[1]

    @tf.function(autograph=False)
    def outer(x):
        indices, _, second = inner(x * 2, tf.eye(2) * x[0, 0])
        return second, indices, x

    @function.Defun(tf.float32, tf.float32)
    def old(a, b):
        return a * tf.sigmoid(b), a - b

    x = static.floats(3, 4)
    static.expect(outer(x), outer(-x), old(x, x + 1))
    static.check()


def test_problems_inside_branches_and_bodies_are_all_listed(flow):
    x = flow.floats(2, 2)
    y = tf.cond(flow.given(True), lambda: tf.linalg.inv(x), lambda: tf.math.lgamma(x))
    z = tf.while_loop(lambda v: tf.linalg.det(v) > 0, lambda v: [tf.math.digamma(v)], [y])
    flow.expect(z, tf.map_fn(tf.math.bessel_i0e, x))
    with pytest.raises(UnsupportedError) as caught:
        flow.load()
    names = ["MatrixInverse", "Lgamma", "MatrixDeterminant", "Digamma", "BesselI0e"]
    assert {p.reason for p in caught.value.problems} == {f"op {name} is not supported" for name in names}
    assert all(p.node.endswith(p.reason.split()[1]) for p in caught.value.problems)


def test_a_stack_of_items_of_different_shapes_is_refused(flow):
    x = flow.floats(4, 3)
    flow.expect(tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, x[:1]).write(1, x).read(flow.given(0)))
    with pytest.raises(UnsupportedError, match="items differ in shape"):
        flow.load()
