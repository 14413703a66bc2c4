"""torch's own samples of its operators give the same bits with and without an audit."""

import random
import warnings
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from audits import report_of
from ranks import on_ranks
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

from bitproof.audit.capture import internals, taps
from bitproof.audit.capture.guard import Guard

DTYPES = torch.float32, torch.bfloat16, torch.complex64
# A dispatch mode changes the first of these, and the audit has kernels for the others.
ALWAYS = "prod", "linalg.pinv", "linalg.lstsq", "linalg.eigvalsh", "linalg.matrix_norm", "matmul"
ALWAYS += "mm", "bmm", "addmm", "baddbmm", "einsum", "nn.functional.linear"


def bits_of(tensor):
    if not isinstance(tensor, torch.Tensor):
        return repr(tensor)
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().flatten()
    return (
        tensor.shape,
        tensor.dtype,
        torch.cat([dense, dense[:1]]).view(torch.uint8).numpy().tobytes(),
    )


def outcome(operator, sample):
    """The bits of its results and of its inputs' gradients, or the type of its error."""
    torch.manual_seed(0)
    own = sample.transform(lambda x: _copy(x) if isinstance(x, torch.Tensor) else x)
    leaves = [t for t in tree_leaves((own.input, own.args, own.kwargs)) if _needs_grad(t)]
    try:
        results = tree_leaves(operator(own.input, *own.args, **own.kwargs))
        if roots := [t for t in results if _needs_grad(t) and t.layout == torch.strided]:
            torch.autograd.backward(roots, [torch.randn_like(root) for root in roots])
    except Exception as error:
        return type(error)
    return [bits_of(t) for t in (*results, *(leaf.grad for leaf in leaves))]


def _copy(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _needs_grad(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def compare(results, operators, most):
    """Returns how many samples were compared."""
    cases = []
    for operator in operators:
        for dtype in set(DTYPES) & operator.supported_dtypes("cpu"):
            grad = operator.supports_autograd and dtype in operator.supported_backward_dtypes("cpu")
            samples = list(operator.sample_inputs("cpu", dtype, requires_grad=grad))
            chosen = random.Random(0).sample(samples, min(len(samples), most))
            cases += [(operator, sample) for sample in chosen]
    before = [outcome(*case) for case in cases]
    watched = []

    def script():
        for case in cases:
            torch.optim.SGD([torch.zeros(1)])  # it has the audit watch again, if that had paused
            with taps.observing(
                lambda operation: None
            ):  # as inside a Function, or at the full level
                watched.append(outcome(*case))

    def resting():
        """As after the judged steps of a compiled run."""
        taps.keep_on(True)
        taps.rest()
        try:
            return [outcome(*case) for case in cases]
        finally:
            taps.keep_on(False)

    errors = []
    with patch.object(Guard, "fail", lambda _, error: errors.append(error)):
        report = report_of(results, script)
    assert not errors, errors
    wrong = [case.message for case in report.cases if case.failed and "gemm/" in case.id]
    assert not wrong, wrong
    both = zip(before, watched, resting(), strict=True)
    differing = [i for i, (want, *got) in enumerate(both) if got != [want, want]]
    # A few operators return memory that was never written, and differ from run to run anyway.
    unstable = {cases[i][0].name for i in differing if _is_unstable(cases[i], before[i])}
    changed = {cases[i][0].name for i in differing} - unstable
    assert not changed, changed
    return len(cases)


def _is_unstable(case, before):
    return "empty" in case[0].name or any(outcome(*case) != before for _ in range(20))


def compare_some(results, count, most):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    chosen = set(map(id, random.Random(0).sample(op_db, count or len(op_db))))
    return compare(results, [op for op in op_db if id(op) in chosen or op.name in ALWAYS], most)


# Importing the samples changes settings of torch's for good, so each test has a process of its own.
@pytest.mark.long
def test_a_seeded_part_of_the_operators(tmp_path):
    assert on_ranks(1, compare_some, tmp_path, 100, 4)[0] > 800


@pytest.mark.slow
def test_every_sample_of_every_operator(tmp_path):
    assert on_ranks(1, compare_some, tmp_path, None, 10**6)[0] > 30_000


def test_an_operator_that_is_defined_under_the_taps_runs_its_devices_kernel():
    seen = []
    with taps.observing(lambda operation: seen.append(operation.name)):
        library = torch.library.Library("defined_late", "DEF")
        library.define("which(Tensor x) -> int")
        library.impl("which", lambda x: 1, "CompositeExplicitAutograd")
        library.impl("which", lambda x: 2, "CPU")
        assert torch.ops.defined_late.which(torch.ones(1)) == 2
    assert "defined_late::which" in seen


def test_an_operator_that_gets_no_tap_ends_the_audit_and_not_the_run():
    taps.register()
    library = torch.library.Library("gets_no_tap", "DEF")
    library.define("one(Tensor x) -> int")
    library.impl("one", lambda x: 1, "CPU")
    errors = []
    with patch.object(internals, "add_tap", side_effect=RuntimeError("no tap")):
        assert torch.ops.gets_no_tap.one(torch.ones(1)) == 1
        with ExitStack() as watching:
            Guard(errors.append).call(watching.enter_context, taps.observing(print))
    assert list(map(str, errors)) == ["no tap"]


def test_between_the_steps_operators_run_their_devices_kernels():
    """The generic kernel of layer norm gives other bits."""
    x = torch.randn(8, 1000)
    want = torch.layer_norm(x, [1000])
    taps.register()
    taps.keep_on(True)
    try:
        taps.rest()
        assert torch.equal(torch.layer_norm(x, [1000]), want)
        assert torch.equal(want.double(), want.to("cpu", torch.float64))
    finally:
        taps.keep_on(False)


def test_the_taps_see_inside_a_subclass_and_not_the_subclass():
    x, seen = TwoTensor(torch.ones(1), torch.zeros(1)), []
    with taps.observing(lambda call: seen.append((call.name, type(call.inputs[0])))):
        y = x * 2
    assert seen == [("aten::mul", torch.Tensor)] * 2
    assert (y.a.item(), y.b.item()) == (2, 0)


def test_a_higher_order_operator_runs_under_the_taps():
    x = torch.ones(2)
    with taps.observing(lambda operation: None):
        y = torch.cond(x.sum() > 0, torch.exp, torch.sin, (x,))
    assert torch.equal(y, x.exp())
