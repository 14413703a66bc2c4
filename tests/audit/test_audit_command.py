"""`bitproof audit` around real commands."""

import os
import re
import shlex
import signal
import subprocess
import sys

import faulty
import pytest
from audits import SCRIPTS, assert_passed, report_of, run_audit, torchrun
from helpers import ENV, SHARED, command, read_reports

from bitproof.cli import main

PLAIN = SCRIPTS / "plain.py"


def digests(output):
    return sorted(re.findall(r"digest of rank \d: .*", output))


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        pytest.param("eager", 1, marks=pytest.mark.slow),
        pytest.param("fp8", 1, marks=pytest.mark.long),
        pytest.param("compiled", 1, marks=pytest.mark.slow),
        pytest.param("ddp", 2, marks=pytest.mark.slow),
        pytest.param("fsdp", 2, marks=pytest.mark.long),
    ],
)
def test_weights_losses_and_random_state_are_those_of_the_run_alone(tmp_path, kind, ranks):
    words = [*(torchrun(ranks) if ranks > 1 else [sys.executable]), PLAIN, "5", kind]
    alone = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    run = run_audit(tmp_path, "--", *words)
    assert_passed(run.report)
    assert len(digests(alone)) == ranks
    assert digests(run.output) == digests(alone)
    assert (run.report.survey.steps, run.report.survey.ranks) == ([1, 2, 3], ranks)
    kinds = {case.id.partition("/")[0] for case in run.report.cases}
    assert {"gemm", "gradient", "update", "weights" if kind == "compiled" else "layer"} <= kinds
    assert not run.report.warnings


@pytest.mark.slow
def test_it_reaches_spawned_ranks_under_a_shell_that_sets_its_own_path(tmp_path):
    script = f"PYTHONPATH=/nowhere {shlex.join([sys.executable, str(PLAIN), '3', 'spawn'])}"
    run = run_audit(tmp_path, "sh", "-c", script)
    assert_passed(run.report)
    assert run.report.survey.ranks == 2


def test_steps_can_be_chosen_and_repeated(tmp_path):
    run = run_audit(tmp_path, "--steps", "2-3", "--every", "4", sys.executable, PLAIN, 8, "eager")
    assert_passed(run.report)
    assert run.report.survey.steps == [2, 3, 6, 7]
    assert "step 8 done" in run.output


@pytest.mark.long
def test_stop_ends_every_rank_at_the_verdict(tmp_path):
    run = run_audit(tmp_path, "--stop", "--steps", "2", *torchrun(), PLAIN, 10**6, "ddp")
    assert_passed(run.report)
    assert run.report.survey.steps == [1, 2]
    assert "step 3 done" not in run.output


def test_a_command_that_fails_after_sound_steps_is_not_green(tmp_path):
    run = run_audit(tmp_path, sys.executable, PLAIN, 3, "crash")
    assert (run.code, run.report.cause) == (1, "the command exited with code 1")
    assert run.report.counts()["passed"]
    assert "RuntimeError: after the last step" in run.output


def test_a_command_that_does_not_train_is_left_alone_and_is_not_green(tmp_path):
    code = "import sys; print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    run = run_audit(tmp_path, sys.executable, "-c", code)
    assert run.code == 3
    assert run.output.startswith("[]\n")
    assert "nothing could be judged" in run.report.cause


def test_steps_that_the_run_never_reaches_are_not_green(tmp_path):
    assert report_of(tmp_path, faulty.untied, False, steps=(7, 8)).exit_code == 3


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['MINE'] = 'ran'")
    code = "import os; print(os.environ.pop('MINE'))"
    shell = f"env -u MINE {shlex.join([sys.executable, '-c', code])}"
    run = run_audit(tmp_path, "sh", "-c", shell, env=ENV | {"PYTHONPATH": str(tmp_path)})
    assert run.output.startswith("ran\n")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "give a command"),
        (["train.py"], "Start a script with `python`"),
        (["--steps", "3-2", "true"], "count upward"),
        (["--stop", "--every", "5", "true"], "--every cannot apply"),
    ],
)
def test_wrong_use_replaces_an_earlier_pass(tmp_path, capsys, arguments, says):
    assert_passed(report_of(tmp_path, faulty.untied, False))
    assert main(["audit", "--results", str(tmp_path), *arguments]) == 2
    assert says in capsys.readouterr().err
    assert read_reports(tmp_path / "audit")[0].status == "bad_input"


COUNTS_SIGNALS = """
import os, signal, sys, time
got = []
signal.signal(int(sys.argv[1]), lambda *_: got.append(1))
print(os.getpid(), flush=True)
while not got:
    time.sleep(0.01)
time.sleep(1)  # as if it saved a checkpoint
print(len(got), flush=True)
"""


def start_job(results, number):
    words = command("audit", "--results", results, sys.executable, "-c", COUNTS_SIGNALS, number)
    return subprocess.Popen(words, stdout=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 130), ("SIGUSR1", 3)])
def test_a_signal_reaches_the_job_once_and_leaves_a_report(tmp_path, send, name, code):
    number = getattr(signal, name).value
    with start_job(tmp_path, number) as process:
        process.stdout.readline()
        send(process.pid, number)
        assert process.stdout.readline() == "1\n"
        assert process.wait(60) == code
    assert (name in read_reports(tmp_path / "audit")[0].cause) == (code == 130)


def test_the_job_ends_if_the_audit_is_killed(tmp_path):
    with start_job(tmp_path, signal.SIGUSR1.value) as process:
        process.stdout.readline()
        process.kill()
        assert process.communicate(timeout=60)[0] == ""  # nothing holds the pipe any more


def test_under_nohup_a_hangup_stops_neither_the_audit_nor_the_command(tmp_path):
    script = "kill -HUP $PPID $$; echo alive"
    words = ["nohup", *command("audit", "--results", tmp_path, "sh", "-c", script)]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert "alive" in done.stdout.splitlines()
    assert done.returncode == 3  # nothing trained


def test_reports_hold_no_value_of_an_argument_or_a_variable(tmp_path):
    secrets = "--token", "MADEUP2", "https://user:MADEUP3@example.invalid/train.py"
    words = "env", "KEY=MADEUP1", sys.executable, PLAIN, 3, "eager", *secrets
    run = run_audit(tmp_path, "--", *words)
    assert_passed(run.report)
    assert run.report.arguments[-2:] == ["env", "plain.py"]
    written = [file.read_text() for file in (tmp_path / "audit").iterdir()]
    assert len(written) == 3
    assert "MADEUP" not in "".join([run.output, *written])


def test_two_audits_can_be_compared_and_each_has_a_page(tmp_path):
    for name, fault in (("first", False), ("again", False), ("wrong", True)):
        report_of(tmp_path / name, faulty.wrong_scale_in_wgrad, fault)
    assert main(["diff", str(tmp_path / "first"), str(tmp_path / "again")]) == 0
    assert main(["diff", str(tmp_path / "first"), str(tmp_path / "wrong")]) == 1
    page = (tmp_path / "wrong/audit/report.html").read_text()
    assert "wgrad is" in page
    assert "underflow" in page


@pytest.mark.slow
def test_it_names_a_known_finding_in_a_script_with_torchao(tmp_path):
    script = SHARED / "repro/own_script.py"
    if not script.exists():
        pytest.skip("the script is absent (../shared/repro)")
    run = run_audit(tmp_path, *torchrun(), script)
    assert_passed(run.report)
    assert {f for case in run.report.cases for f in case.findings} == {"torchao-gather-bf16-policy"}
