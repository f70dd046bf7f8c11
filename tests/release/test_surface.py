"""Programs and scripts that were written against the release keep working."""

import pkgutil
import re

import pytest

from harness.cluster import ROOT
from tests.release import surface
from tests.release.installing import released_docs

pytestmark = pytest.mark.slow


@pytest.fixture
def main(released):
    name, target = released["script"]
    assert f'{name} = "{target}"' in (ROOT / "pyproject.toml").read_text()
    return pkgutil.resolve_name(target)


def test_every_documented_name_parameter_method_and_attribute_remains(released):
    promised = surface.documented(released["python"], released_docs())
    assert {"restore() takes step by keyword", "checkpoint.manifest is an attribute"} <= set(promised)
    assert "CheckpointStore.verify() has the default quick=False" in promised
    surface.assert_kept(promised, surface.of_python(surface.results_of(released["places"]["RUN"])))


def test_every_command_and_flag_remains(released, main):
    assert "ray-ckpt pull takes --step with a value" in released["help"]
    surface.assert_kept(released["help"], surface.of_help(main))


def test_every_exit_code_and_json_key_remains(released, main, tmp_path):
    current = surface.of_calls(main, released["lines"], {**released["places"], **surface.local_folders(tmp_path)})
    surface.assert_kept(released["calls"], current)


def test_the_calls_reach_every_command_exit_code_and_list_of_the_release(released):
    calls, commands = "\n".join(released["calls"]), re.findall(r"ray-ckpt (\w+) is a command", str(released["help"]))
    assert set(map(int, re.findall(r"exits with (\d+)", calls))) == set(released["codes"])
    assert set(re.findall(r"`(\w+)[^`\n]*`: JSON is printed", calls)) == set(commands)
    lists = set(re.findall(r"`(\w+)[^`\n]*`: (\S+) is a list", calls))
    assert lists == set(re.findall(r"`(\w+)[^`\n]*`: (\S+)\[\] is printed", calls))
