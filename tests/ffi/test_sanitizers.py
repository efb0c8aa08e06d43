"""The GPU's host code on simulated streams: clean as it is, and wrong without any one wait."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

FOLDERS = ("core", "cpu", "cuda", "fused", "memory", "simulator")
# A statement that orders streams, or has a thread wait for one or for other threads.
VERBS = "hold|order|join|await|wait|await_progress|await_download|await_idle|drain"
WAIT = re.compile(rf"(\s*(?:if \(.*\) )?)([\w\[\]().>-]*\b(?:{VERBS})\(.*\);)")
# It runs only once something has failed, and the handler then drains the streams too.
SPARE = {"host_update.cc: device_.drain();"}


def build(ffi, sanitizer, program):
    flags = ["-std=c++20", "-O0", "-ffp-contract=off", "-pthread", "-fno-sanitize-recover=all"]
    flags += [f"-fsanitize={sanitizer}", f"-I{ffi / 'simulator'}", f"-I{ffi}"]
    sources = [*Path(__file__).parent.glob("*.cc")]
    sources += [source for folder in FOLDERS for source in (ffi / folder).glob("*.cc")]
    subprocess.run(["c++", *flags, *sources, "-o", program], check=True)


def run(program, **env):
    # Older sanitizers cannot run under the address randomisation of newer kernels.
    fixed = ["setarch", "-R"] if shutil.which("setarch") else []
    if fixed and subprocess.run([*fixed, "true"], capture_output=True).returncode:
        fixed = []
    env = os.environ | env | {"TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run([*fixed, program], env=env, capture_output=True, text=True, timeout=100)


def test_every_transport_is_clean_under_address_sanitizer(tmp_path):
    build(ROOT / "ffi", "address,undefined", tmp_path / "program")
    result = run(tmp_path / "program")
    assert (result.returncode, result.stderr) == (0, "")


def test_they_are_clean_under_thread_sanitizer_and_fail_without_any_one_wait(tmp_path):
    ffi, waits = shutil.copytree(ROOT / "ffi", tmp_path / "ffi"), []
    for source in sorted(
        [
            *ffi.glob("cuda/*.cc"),
            *ffi.glob("fused/*.cc"),
            *ffi.glob("memory/*.cc"),
            ffi / "cpu/pipeline.cc",
        ]
    ):
        lines = source.read_text().splitlines()
        for i, line in enumerate(lines):
            if match := WAIT.match(line):
                lines[i] = f'{match[1]}if (!std::getenv("WITHOUT_{len(waits)}")) {match[2]}'
                waits.append(f"{source.name}: {match[2]}")
        source.write_text("\n".join(["#include <cstdlib>", *lines]))
    build(ffi, "thread", tmp_path / "program")
    result = run(tmp_path / "program")
    assert (result.returncode, result.stderr) == (0, "")

    assert len(waits) > 20
    passing = {
        wait
        for i, wait in enumerate(waits)
        if not run(tmp_path / "program", **{f"WITHOUT_{i}": "1"}).returncode
    }
    assert passing <= SPARE
