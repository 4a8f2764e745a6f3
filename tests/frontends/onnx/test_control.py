"""If, Loop, Scan and sequences, and values whose rank only a run decides."""

import numpy as np
import pytest

from mnnconv.errors import UnsupportedError
from mnnconv.ir import ops
from tests.frontends.onnx.models import check, parse, translated
from tests.support import randn

TRUE, FALSE = np.array(True), np.array(False)
ROWS = {"x": randn(3, 2)}, {"x": randn(1, 2)}


def test_nested_ifs_read_outer_values():
    model = parse("""g (bool a, bool[1] b, float[n,2] x) => (float[?,2] y) {
        e = Exp(x)
        y = If(a) <
            then_branch = t () => (float[?,2] u) {
                u = If(b) <
                    then_branch = tt () => (float[?,2] v) { v = Concat <axis = 0> (x, e) },
                    else_branch = te () => (float[?,2] w) { w = Identity(e) }>
            },
            else_branch = f () => (float[?,2] z) { z = Neg(x) }>
    }""")
    check(model, *({"a": a, "b": b[None], "x": randn(3, 2)} for a, b in [(TRUE, TRUE), (TRUE, FALSE), (FALSE, TRUE)]))


@pytest.mark.parametrize(("trips", "condition"), [("m", "go"), ("m", ""), ("", "go")])
def test_loop_ends_by_count_or_condition(trips, condition):
    model = parse(f"""g (int64 m, bool go, float[2] x) => (float[2] y, float[?,2] all) <float limit = {{20}}> {{
        y, all = Loop("{trips}", "{condition}", x) <
            body = b (int64 i, bool c, float[2] v) => (bool again, float[2] next, float[2] entry) {{
                step = Cast <to = 1> (i)
                more = Add(v, x)
                next = Add(more, step)
                total = ReduceSum <keepdims = 0> (next)
                again = Less(total, limit)
                entry = Neg(next)
            }}>
    }}""")
    check(model, *({"m": np.array(m), "go": TRUE, "x": np.array([1, 0.5], np.float32)} for m in (2, 50)))


def test_loop_that_grows_a_value_or_never_runs():
    model = parse("""g (int64 m, float[1,2] x) => (float[?,2] y) {
        y = Loop(m, "", x) <body = b (int64[1] i, bool[1] c, float[?,2] v) => (bool[1] again, float[?,2] next) {
            again = Identity(c)
            next = Concat <axis = 0> (v, x)
        }>
    }""")
    check(model, *({"m": np.array(m), "x": randn(1, 2)} for m in (0, 3)))


@pytest.mark.parametrize("new_axis", [0, 1])
def test_loop_that_appends_to_a_sequence(new_axis):
    model = parse(f"""g (float[n,2] x) => (float[] y) {{
        rows = SplitToSequence <keepdims = 1> (x)
        count = SequenceLength(rows)
        empty = SequenceEmpty()
        list = Loop(count, "", empty) <body = b (int64 i, bool c, seq(float[]) s) => (bool again, seq(float[]) next) {{
            again = Identity(c)
            row = SequenceAt(rows, i)
            e = Exp(row)
            next = SequenceInsert(s, e)
        }}>
        y = ConcatFromSequence <axis = 1, new_axis = {new_axis}> (list)
    }}""")
    check(model, *ROWS)


EDITED = """g (int64 m, float[n,2] x) => (float[?,2] y) <int64 three = {{3}}, int64 front = {{0}}> {{
    first = SequenceConstruct(x)
    list = Loop({}, "", first) <body = b (int64 i, bool c, seq(float[]) s) => (bool again, seq(float[]) next) {{
        again = Identity(c)
        head = SequenceAt(s, front)
        wider = Concat <axis = 0> (head, x)
        next = SequenceInsert(s, wider, front)
    }}>
    shorter = SequenceErase(list)
    y = ConcatFromSequence <axis = 0> (shorter)
}}"""


def test_loop_of_known_length_may_edit_a_sequence():
    check(parse(EDITED.format("three")), *({"m": np.array(1), **feeds} for feeds in ROWS))
    with pytest.raises(UnsupportedError, match="length of the sequence must be known"):
        translated(parse(EDITED.format("m")))


def test_appending_tensors_of_varying_shapes():
    model = parse("""g (int64 m) => (int64[?] y) <int64 zero = {0}, int64 one = {1}> {
        empty = SequenceEmpty <dtype = 7> ()
        list = Loop(m, "", empty) <body = b (int64 i, bool c, seq(int64[]) s) => (bool again, seq(int64[]) next) {
            again = Identity(c)
            entry = Range(zero, i, one)
            next = SequenceInsert(s, entry)
        }>
        y = ConcatFromSequence <axis = 0> (list)
    }""")
    check(model, {"m": np.array(4)}, {"m": np.array(2)})


def test_sequences_of_known_length():
    model = parse("""g (float[n,5] x, bool flip) => (float[n,?] y) <int64 two = {2}> {
        pieces = SplitToSequence <axis = 1> (x, two)
        mapped = SequenceMap(pieces) <body = b (float[n,?] p) => (float[n,?] q) { q = Abs(p) }>
        chosen = If(flip) <
            then_branch = t () => (seq(float[]) a) { a = Identity(mapped) },
            else_branch = f () => (seq(float[]) b) { b = Identity(pieces) }>
        y = ConcatFromSequence <axis = 1> (chosen)
    }""")
    check(model, *({"x": randn(2, 5), "flip": flip} for flip in (TRUE, FALSE)))


def test_scan_over_axes_and_directions():
    model = parse("""g (float[2] h, float[2,n] x, float[n,2] z) => (float[2] last, float[2,n] y) {
        last, y = Scan(h, x, z) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] s, float[2] a, float[2] b) => (float[2] next, float[2] entry) {
                product = Mul(s, a)
                next = Add(product, b)
                entry = Tanh(next)
            }>
    }""")
    check(model, *({"h": randn(2), "x": randn(2, n), "z": randn(n, 2)} for n in (1, 4)))


def squeezing(rest, output):
    """PyTorch's `x.squeeze(2)` on an axis of unknown size, followed by `rest`."""
    text = f"""g (float[2,3,n] x) => ({output} y) <int64[1] axis = {{2}}, int64[1] one = {{1}}> {{
        size = Shape <start = 2> (x)
        single = Equal(size, one)
        s = If(single) <
            then_branch = t () => (float[2,3] a) {{ a = Squeeze(x, axis) }},
            else_branch = f () => (float[2,3,n] b) {{ b = Identity(x) }}>
        {rest}
    }}"""
    return parse(text, w=randn(3, 4))


def test_branch_that_cannot_run_is_dropped():
    model = squeezing("y = Gemm(s, w)", "float[2,4]")
    assert not any(isinstance(node.op, ops.If) for node in translated(model).nodes)
    check(model, {"x": randn(2, 3, 1)})


def test_ranks_that_agree_again_keep_both_branches():
    model = squeezing("t = Softmax(s) y = Flatten(t)", "float[2,?]")
    check(model, {"x": randn(2, 3, 1)}, {"x": randn(2, 3, 4)})


def test_output_rank_follows_the_declaration_with_a_notice(caplog):
    check(squeezing("y = Relu(s)", "float[2,3]"), {"x": randn(2, 3, 1)})
    assert "other ranks than the declared ones are an error" in caplog.text


def test_output_of_unknown_rank_needs_fixed_sizes():
    model = squeezing("y = Relu(s)", "float[]")
    with pytest.raises(UnsupportedError, match=r"--inputShape \(node 's'\)"):
        translated(model)
    check(model, {"x": randn(2, 3, 4)}, shapes={"x": (2, 3, 4)})


def test_squeeze_of_every_axis():
    model = parse("g (float[n,3,h,w] x) => (float[n,4] y) { s = Squeeze(x) y = Gemm(s, w) }", w=randn(3, 4))
    check(model, {"x": randn(2, 3, 1, 1)}, {"x": randn(5, 3, 1, 1)})


def test_several_outputs_follow_their_declarations():
    model = parse("""g (float[n,1] x) => (float[n] a, float[n] b, float[n] c) {
        a = Squeeze(x)
        e = Exp(x)
        b = Squeeze(e)
        m = Neg(x)
        c = Squeeze(m)
    }""")
    check(model, {"x": randn(2, 1)}, {"x": randn(5, 1)})


def test_rank_that_differs_only_inside_a_branch():
    model = parse("""g (bool c, float[n,3] x) => (float[?] y) <int64[1] flat = {-1}> {
        s = If(c) <
            then_branch = t () => (float[] a) { a = Squeeze(x) },
            else_branch = f () => (float[] b) { b = Neg(x) }>
        y = Reshape(s, flat)
    }""")
    check(model, *({"c": c, "x": randn(n, 3)} for c in (TRUE, FALSE) for n in (1, 2)))


def test_scan_of_opset_8_has_a_batch_axis():
    text = """g (float[2,3] h, float[2,4,3] x) => (float[2,3] last, float[2,4,3] y) {
        last, y = Scan("", h, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[3] s, float[3] a) => (float[3] next, float[3] entry) {
                next = Add(s, a)
                entry = Tanh(next)
            }>
    }"""
    check(parse(text, 8), {"h": randn(2, 3), "x": randn(2, 4, 3)})


def test_optional_values():
    model = parse("""g (float[2] x) => (float[2] y, bool some, bool none) {
        full = Optional(x)
        empty = Optional <type = float[2]> ()
        y = OptionalGetElement(full)
        some = OptionalHasElement(full)
        none = OptionalHasElement(empty)
    }""")
    check(model, {"x": randn(2)})


def test_loop_that_stacks_the_results_of_an_if():
    model = parse("""g (int64 m, float[n,2] x) => (float[?,n,2] y) {
        empty = SequenceEmpty()
        list = Loop(m, "", empty) <body = b (int64 i, bool c, seq(float[]) s) => (bool again, seq(float[]) next) {
            again = Identity(c)
            later = Cast <to = 9> (i)
            entry = If(later) <
                then_branch = t () => (float[n,2] u) { u = Neg(x) },
                else_branch = f () => (float[n,2] v) { v = Exp(x) }>
            next = SequenceInsert(s, entry)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (list)
    }""")
    check(model, *({"m": np.array(3), **feeds} for feeds in ROWS))
