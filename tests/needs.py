"""What a test needs from the machine. Where CI is meant to provide all of it, a lack is a failure."""

import os
import shutil

import pytest


def need(condition, what):
    if condition:
        return
    if os.environ.get("REQUIRE_ALL"):
        pytest.fail(f"REQUIRE_ALL is set, and this test needs {what}")
    pytest.skip(f"needs {what}")


def need_programs(*programs):
    for program in programs:
        need(shutil.which(program), f"`{program}` on PATH")


def some_on_ray(cases, *chosen):
    """For `parametrize`: the jobs of the chosen cases run on Ray, and the others' on local ranks."""
    assert set(chosen) <= set(cases)
    return [pytest.param(case, marks=[pytest.mark.cluster] * (case in chosen)) for case in cases]
