import itertools

import numpy as np
import tensorflow as tf

from tests.frontends.tensorflow.nets import raw

SHAPES = [(6,), (4, 6), (2, 4, 6), (2, 3, 4, 6), (2, 2, 3, 2, 6)]


def test_shapes_and_fills(net):
    for shape in SHAPES:
        x = net.floats(*shape)
        sizes = raw.Shape(input=x)
        net.expect(sizes, raw.Shape(input=x, out_type=tf.int64), raw.Size(input=x), raw.Rank(input=x))
        net.expect(raw.ZerosLike(x=x), raw.OnesLike(x=x), tf.fill(sizes, net.given(2.5)), tf.fill(sizes, 7))
        net.expect(raw.ShapeN(input=[x, x[0]])[0], raw.Empty(shape=sizes, dtype=tf.float32, init=True))
        net.expect(raw.BroadcastArgs(s0=sizes, s1=[3, *[1] * len(shape)]), tf.ensure_shape(x, shape))
    net.expect(tf.range(net.given(1), 9, 3), tf.range(5.0, net.given(-1.0), -1.5))
    net.expect(
        raw.LinSpace(start=net.given(-1.0), stop=2.0, num=5), raw.LinSpace(start=net.given(3.0), stop=2.0, num=1)
    )
    net.check()


def test_rearranging(net):
    for shape in SHAPES:
        x, rank = net.floats(*shape), len(shape)
        net.expect(tf.reshape(x, [-1, 3]), tf.reshape(x, [tf.shape(x)[0], -1]), tf.transpose(x))
        net.expect(tf.transpose(x, np.roll(range(rank), 1)), tf.expand_dims(x, -2), tf.squeeze(x[None], [-rank - 1]))
        net.expect(tf.tile(x, [2, *[1] * (rank - 1)]), tf.tile(x, net.given([2] * rank)))
        net.expect(tf.broadcast_to(x[..., :1], [2, *shape]), tf.reverse(x, [-1]), tf.reverse(x, list(range(rank))))
        net.expect(raw.Reverse(tensor=x, dims=[True, *[False] * (rank - 1)]))
        net.expect(tf.roll(x, -8, -1), tf.roll(x, [1, 2], [0, -1]), tf.roll(x, net.given(1), 0))
    net.expect(tf.squeeze(net.given(net.weights(1, 3, 1, 2))), tf.reshape(net.floats(4, 3), net.given([2, -1, 3])))
    x, lengths = net.floats(3, 4, 3), net.given([2, 0, 3], np.int64)
    net.expect(tf.reverse_sequence(x, lengths, 1, 0), tf.reverse_sequence(x, lengths, 0, 2))
    net.check()


def test_joining_and_splitting(net):
    for shape in SHAPES:
        a, b = net.floats(*shape), net.floats(*shape)
        for axis in (0, -1):
            net.expect(tf.concat([a, b, net.weights(*shape)], axis), tf.stack([a, b], axis))
            net.expect(tf.split(a, 2, axis), tf.split(a, [1, -1], axis), tf.unstack(a, shape[axis], axis)[:2])
        net.expect(raw.Concat(concat_dim=len(shape) - 1, values=[a, b]))
    net.expect(tf.split(a, net.given([2, -1, 1]), -1), tf.stack([net.given(1), 2]))
    net.expect(tf.parallel_stack([net.given([1.0, 2.0]), net.given([3.0, 4.0])]))
    net.check()


def test_slices(net):
    x, s = net.floats(4, 5, 6), np.s_
    indices = [
        s[1], s[-1], s[1:3], s[::-1], s[..., ::2], s[:, None, 2], s[None, ..., None, -2], s[3:0:-2, -4:-1, 1],
        s[..., -2:-6:-1], s[1, 2, 3], s[:100, -100:], s[:, 4:1:-1, None, ::-3], s[0, ..., 0],
    ]  # fmt: skip
    net.expect([x[index] for index in indices])
    i, j = net.given(1), net.given(-1)
    net.expect(x[i], x[j], x[:, i:j], x[i:, j, ::2], x[..., j:i:-1], x[i, None, :i])
    for shape in SHAPES:
        y, rank = net.floats(*shape), len(shape)
        net.expect(y[..., 1:4], tf.slice(y, [1] * rank, [-1] * rank), tf.slice(y, net.given([1] * rank), [1] * rank))
    net.expect(tf.slice(x, [0, 1, 2], net.given([2, -1, 3])))
    update = {"begin": [1, 0], "end": [0, 4], "strides": [1, 2], "end_mask": 1, "value": net.floats(3, 2, 6)}
    net.expect(raw.TensorStridedSliceUpdate(input=x, **update))
    net.check({i: 2, j: -2})


def test_padding(net):
    for shape in SHAPES:
        x, widths = net.floats(*shape), [[1, 0], [0, 1], [1, 1], [0, 0], [3, 2]][: len(shape)]
        net.expect([tf.pad(x, widths, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")])
        net.expect(
            tf.pad(x, widths, constant_values=-1.5), tf.pad(x, net.given(widths), constant_values=net.given(2.0))
        )
    net.expect(tf.pad(net.ints(2, 3), np.array([[1, 2], [0, 1]], np.int64), constant_values=4))
    net.check()


def test_gathering(net):
    for shape, axis in itertools.product(SHAPES, (0, -1)):
        x = net.floats(*shape)
        net.expect(
            [tf.gather(x, at, axis=axis) for at in (1, [1, 0, 1], net.ints(2, 2, low=0, high=2, dtype=np.int64))]
        )
    x, at = net.floats(2, 3, 4, 5), net.ints(2, 3, 2, low=0, high=3)
    net.expect([tf.gather(x, at, axis=axis, batch_dims=batch) for axis, batch in [(1, 1), (2, 1), (3, 2), (2, -1)]])
    net.expect(raw.Gather(params=x, indices=net.given([1, 1, 0])))
    net.expect([tf.gather_nd(x, net.ints(3, 2, depth, low=0, high=2)) for depth in (1, 2, 4)])
    net.expect([tf.one_hot(net.ints(2, 3, low=-1, high=5), 4, 2.0, -1.0, axis) for axis in (-1, 0, 1)])
    net.check()


def test_scattering(net):
    x, updates = net.floats(4, 3, 2), net.floats(3, 2)
    distinct, repeated = net.given([[0, 1], [3, 0], [2, 2]]), net.given([[0, 1], [3, 0], [0, 1]])
    net.expect(tf.scatter_nd(repeated, updates, [4, 3, 2]), tf.tensor_scatter_nd_update(x, distinct, updates))
    for name in ("add", "sub", "max", "min"):
        net.expect(getattr(tf, f"tensor_scatter_nd_{name}")(x, repeated, updates))
    dense = {"output_shape": [4, 3], "sparse_values": net.floats(3), "default_value": 9.0, "validate_indices": False}
    net.expect(raw.SparseToDense(sparse_indices=distinct, **dense))
    net.expect(tf.math.invert_permutation(net.given([2, 0, 3, 1])))
    net.expect(tf.unravel_index(net.given([5, 0, 23]), [2, 3, 4]), tf.unravel_index(net.given(7), [4, 3]))
    net.check()


def test_shapes_that_depend_on_values(net):
    x, labels = net.floats(6, 3), net.given([1, 0, 1, 2, 1, 0])
    net.expect(tf.where(x > 0), tf.where(net.given([0.0, -1.0, 2.0])), tf.boolean_mask(x, labels > 0))
    net.expect(tf.unique(labels), tf.unique_with_counts(labels, tf.int64), raw.ListDiff(x=labels, y=net.given([0, 7])))
    parts = tf.dynamic_partition(x, labels, 3)
    net.expect(parts, tf.dynamic_stitch(tf.dynamic_partition(tf.range(6), labels, 3), [part * 2 for part in parts]))
    net.check({labels: [2, 2, 2, 1, 0, 2]})


def test_diagonals(net):
    for shape in [(3, 3), (2, 3, 5), (2, 1, 4, 2)]:
        x = net.floats(*shape)
        net.expect([tf.linalg.band_part(x, *band) for band in [(-1, 0), (0, -1), (1, 1), (net.given(0), 0)]])
        net.expect(tf.linalg.diag_part(x), tf.linalg.diag(x), raw.MatrixDiag(diagonal=x))
        net.expect(tf.linalg.set_diag(x, net.floats(*shape[:-2], min(shape[-2:]))))
    net.expect(tf.linalg.diag(net.floats(2, 3), num_rows=3, num_cols=5, padding_value=7), tf.eye(tf.shape(x)[2]))
    net.check()
