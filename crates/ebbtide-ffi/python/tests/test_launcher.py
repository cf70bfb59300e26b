"""`python -m ebbtide`. These tests need the built package, but no GPU."""

import os
import subprocess
import sys

import pytest

REPORT = "import torch; print(torch.cuda.get_allocator_backend())\n"


def python(*arguments, folder=None, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"]])
@pytest.mark.parametrize("options", [["-O", "-m"], ["-Om"]])
def test_a_program_sees_what_it_would_without_ebbtide(tmp_path, options, program):
    (tmp_path / "sitecustomize.py").write_text("print('the site is customised')")
    (tmp_path / "job.py").write_text(
        "import sys\n"
        "print(__name__, sys.argv, sys.path, sys.flags, 'torch' in sys.modules)\n"
        "sys.exit(3)"
    )
    where = {"folder": tmp_path, "PYTHONPATH": str(tmp_path)}
    plain = python("-O", *program, "-h", "two words", **where)
    launched = python(*options, "ebbtide", *program, "-h", "two words", **where)
    assert (launched.returncode, launched.stderr) == (3, "")
    assert launched.stdout.endswith(plain.stdout)
    assert plain.stdout.startswith("the site is customised")
    assert launched.stdout.count("the site is customised") == 2


def test_a_program_and_the_processes_that_it_starts_get_ebbtide(tmp_path):
    (tmp_path / "job.py").write_text(
        "import importlib.util, multiprocessing\n"
        "importlib.util.find_spec('torch')\n"
        f"{REPORT}"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process().start()"
    )
    result = python("-m", "ebbtide", "job.py", folder=tmp_path)
    assert result.stdout.split() == ["ebbtide"] * 2, result.stderr


def test_each_rank_of_torchrun_gets_ebbtide(tmp_path):
    (tmp_path / "job.py").write_text(REPORT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    result = python(
        *torchrun, "--local-addr=127.0.0.1", "-m", "ebbtide", "job.py", folder=tmp_path
    )
    assert result.stdout.count("ebbtide") == 2, result.stderr


def test_a_bad_setting_stops_the_program():
    result = python("-m", "ebbtide", "-c", REPORT, EBBTIDE_CONF="limt:1GiB")
    assert (result.returncode, result.stdout) == (1, "")
    assert "did you mean `limit`" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-m", "ebbtide"], "usage:"),
        (["-E", "-m", "ebbtide", "job.py"], "does not work with -E"),
        (["-m", "ebbtide", "-I", "job.py"], "does not work with -I"),
    ],
)
def test_a_command_that_would_not_use_ebbtide_is_refused(arguments, cause):
    result = python(*arguments)
    assert result.returncode != 0
    assert cause in result.stderr
