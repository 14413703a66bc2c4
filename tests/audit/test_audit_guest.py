"""An audit changes no bit of a run, and no error of its own reaches the run."""

import ast
import hashlib
import io
import pickle
import sys
import tempfile
import threading
from collections import Counter

import pytest
import steps
import torch
from audits import SCRIPTS, assert_passed, report_of, run_audit
from helpers import ENV, ROOT
from parts import Fp8Linear, batches, loss_of, mlp, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from bitproof.audit.capture import guard, host, internals
from bitproof.audit.checks.reader import Reader
from bitproof.audit.record import Record
from bitproof.cli import main


def busy_script(digests, layers=1, passes=2):
    """It reaches every kind of hook, and adds the digest of all that it computed to `digests`."""
    model = nn.Sequential(*(mlp(Fp8Linear, seed) for seed in range(layers)), nn.Dropout(0.1))
    model[0][1] = nn.ReLU()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-2), torch.amp.GradScaler("cpu")
    results = []
    for step in range(3):
        for batch in batches(passes, step):
            results.append(loss_of(lambda x: checkpoint(model, x, use_reentrant=False), batch))
            scaler.scale(results[-1]).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step(lambda: None)
        scaler.update()
        optimizer.zero_grad()
        if step == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()))
            for own, state in zip((model, optimizer), saved, strict=True):
                own.load_state_dict(state)
    results += [*model.parameters(), torch.get_rng_state()]
    digests.append(hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in results)).digest())


@pytest.mark.parametrize("every", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_an_error_at_each_hook_leaves_the_run_its_bits(tmp_path, monkeypatch, every):
    real, calls, broken = guard.Guard.call, Counter(), [None]

    def call(own, function, /, *args, **kwargs):
        inner = getattr(function, "func", function)
        hook = f"{inner.__qualname__}:{inner.__code__.co_firstlineno}"

        def maybe_broken(*args, **kwargs):
            calls[hook] += 1
            result = function(*args, **kwargs)
            if (hook, calls[hook]) == broken[0]:
                raise RuntimeError("injected")
            return result

        return real(own, maybe_broken, *args, **kwargs)

    monkeypatch.setattr(guard.Guard, "call", call)
    busy_script(digests := [])
    assert_passed(report_of(tmp_path, busy_script, digests))
    assert len(calls) >= 20
    places = sorted({(hook, n) for hook, count in calls.items() for n in (1, count)})
    for broken[0] in places[::every]:
        calls.clear()
        report = report_of(tmp_path, busy_script, digests)
        assert (report.exit_code, digests.pop()) == (3, digests[0]), broken
        assert "injected" in report.cause
    assert len(digests) == 2
    assert digests[0] == digests[1]


@pytest.mark.parametrize(
    ("owner", "name"), [(Reader, "read"), (Reader, "record"), (Record, "write")]
)
def test_so_does_an_error_in_judging_or_a_full_disk(tmp_path, monkeypatch, owner, name):
    def full(*args):
        raise OSError(28, "No space left on device")

    busy_script(digests := [])
    monkeypatch.setattr(owner, name, full)
    report = report_of(tmp_path, busy_script, digests)
    assert (report.exit_code, digests[1]) == (3, digests[0])
    assert "No space left" in report.cause


def test_it_adds_nothing_to_the_autograd_graph(tmp_path):
    def script():
        first, saved = internals.next_node(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(1) or t, lambda t: t):
            model = mlp()
            train(model, torch.optim.AdamW(model.parameters()))
        counts.append((internals.next_node() - first, len(saved)))

    counts = []
    script()
    assert_passed(report_of(tmp_path, script))
    assert counts[0] == counts[1]


def test_a_torch_that_lacks_a_name_is_not_patched(tmp_path, monkeypatch, capsys, request):
    request.addfinalizer(internals.missing.cache_clear)
    internals.missing.cache_clear()
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    backward, seen = torch.autograd._engine_run_backward, []
    report = report_of(tmp_path, lambda: seen.append(torch.autograd._engine_run_backward))
    assert (report.exit_code, seen) == (3, [backward])
    assert "needs torch._C._current_autograd_node" in report.cause
    capsys.readouterr()
    assert main(["doctor", "--backend", "bitproof"]) == 0
    assert "cannot judge runs with torch: no torch._C._current_au" in capsys.readouterr().out


@pytest.mark.parametrize("part", internals.NAMES)
def test_the_pinned_stack_has_every_private_name(part):
    assert internals.missing(part) == []


def test_private_names_are_in_one_module_for_torch_and_in_the_adapter_of_a_stack():
    found = set()
    for file in (ROOT / "src/bitproof/audit").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            names = []
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in (
                "self",
                "session",
            ):
                names = [node.attr]
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = ast.unparse(node).replace(".", " ").split()
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
                names = [ast.unparse(name).strip("'") for name in node.args[1:2]]
            if any(name.startswith("_") and not name.endswith("__") for name in names):
                found.add(file.name)
    assert found == {"internals.py", "megatron.py", "deepspeed.py", "transformer_engine.py"}


def test_what_it_wraps_still_pickles_and_is_put_back(tmp_path):
    def wrapped():
        optimizer = torch.optim.Optimizer
        own = optimizer.__init__, optimizer.load_state_dict, optimizer.state_dict
        clips = nn.utils.clip_grad_norm_, nn.utils.clip_grads_with_norm_
        return [torch.load, nn.Module.load_state_dict, torch.amp.GradScaler.scale, *clips, *own]

    def script():
        assert wrapped() != before
        assert pickle.loads(pickle.dumps(wrapped())) == wrapped()
        model = mlp()
        loss_of(model, batches(1)[0]).backward()
        pickle.dumps([model, torch.optim.AdamW(model.parameters())])

    before = wrapped()
    report_of(tmp_path, script)
    assert wrapped() == before
    assert "bitproof" not in {thread.name for thread in threading.enumerate()}


def test_a_record_that_cannot_be_written_is_not_green(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))"
    code = f"import faulty; {limit}; faulty.untied(False); print('finished')"
    with tempfile.TemporaryDirectory() as cache:  # it may not write large .pyc files either
        env = ENV | {"PYTHONPATH": str(SCRIPTS), "PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": cache}
        run = run_audit(tmp_path, sys.executable, "-c", code, env=env)
    assert (run.code, "finished" in run.output.splitlines()) == (3, True)


@pytest.fixture
def slow_copies(monkeypatch):
    """As on a GPU, a copy to the host holds garbage until it is waited for. Counts those waits."""
    waits = []

    class Copy:
        def __init__(self, tensor):
            self.values = tensor.clone(memory_format=torch.contiguous_format)
            self.target = torch.empty_like(self.values)
            self.target.view(-1).view(torch.uint8).fill_(255)

        def synchronize(self):
            self.target.copy_(self.values)

    def start_copy(tensor):
        host._copies.append(copy := Copy(tensor))
        return copy.target

    monkeypatch.setattr(host, "start_copy", start_copy)
    monkeypatch.setattr(host, "wait", lambda wait=host.wait: waits.append(wait()))
    return waits


def test_the_training_thread_hardly_waits_for_its_device(tmp_path, slow_copies):
    def blocking_operators(work):
        with torch.profiler.profile() as profile:
            work()
        names = "aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::masked_select"
        return sum(event.name in names for event in profile.events())

    reports = []
    alone = blocking_operators(lambda: busy_script([], 2, 3))
    watched = blocking_operators(lambda: reports.append(report_of(tmp_path, busy_script, [], 2, 3)))
    assert_passed(reports[0])
    assert watched - alone + len(slow_copies) <= 3


def test_more_micro_batches_add_no_gemm_or_layer_checks(tmp_path, monkeypatch):
    counts, read = Counter(), Reader.read
    monkeypatch.setattr(
        Reader, "read", lambda own, e: read(own, e) or counts.update([type(e).__name__])
    )
    found = []
    for passes in (2, 12):
        counts.clear()
        assert_passed(report_of(tmp_path, busy_script, [], 1, passes))
        found.append((counts["Gemm"], counts["LayerResult"]))
    assert found[0] == found[1] != (0, 0)


def test_a_function_whose_calls_torch_hides_is_not_green(tmp_path, monkeypatch):
    """So it is on torch 2.16, for an `apply` that was bound before the audit began."""
    monkeypatch.setattr(internals, "escapes_applying", lambda kind: True)
    report = report_of(tmp_path, steps.fused_norm)
    assert (report.exit_code, "apply was bound to a name" in report.cause) == (3, True)
