"""What a killed `cp` or `keep` leaves behind, and what `gc` makes of it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.store.copies import replica
from ray_ckpt_bridge.store.transfer.remote import Remote
from tests.cli.runs import ROOT, Run, killed_at
from tests.store.saving import BLOCK, trainer_files

DIES = """
import os, sys
from ray_ckpt_bridge.cli import main
replace = os.replace
os.replace = lambda source, target: os._exit(9) if target.endswith(sys.argv[1]) else replace(source, target)
main(sys.argv[2:])
"""
OLD_STYLE = f".{'0' * 32}.tmp"


def killed_writing(name, *arguments):
    assert subprocess.run([sys.executable, "-c", DIES, name, *map(str, arguments)], cwd=ROOT).returncode == 9


def age(folder, pattern="*"):
    for path in Path(folder).rglob(pattern):
        os.utime(path, (0, 0))


def test_a_killed_keep_is_collected(cli, run):
    run.save(1)
    before = run.contents()
    killed_writing("model.safetensors", "keep", run.uri)
    assert not CheckpointStore(run.uri).collect_garbage(quick=True)
    assert cli("ls", run.uri, "--total", "--json").json["garbage"] > 0
    assert cli("gc", run.uri, "--yes").code == 0
    assert run.contents() == before
    assert "kept" not in run.remote.children()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ours", "rays"])
@pytest.mark.parametrize("then", ["gc", "cp"])
def test_a_killed_copy_is_collected_or_finished_with_nothing_left_over(kind, then, cli, run, tmp_path):
    names = [run.save(step) if kind == "ours" else run.save_as_ray_does(step)[0] for step in (1, 2)]
    run.tell_ray(*names)
    copy, expected = Run(tmp_path / "to", tmp_path), run.contents()
    killed_writing(f"{names[0]}/checkpoint/model.safetensors", "cp", run.uri, copy.uri)
    if then == "gc":
        assert [folder["path"] for folder in cli("gc", copy.uri, "--yes", "--json").json["folders"]] == names[:1]
        expected = {path: data for path, data in expected.items() if path.startswith((names[1], "attempts"))}
    else:
        assert cli("cp", run.uri, copy.uri).code == 0
    assert copy.contents() == expected


def test_a_half_written_record_is_collected(cli, run, tmp_path):
    run.tell_ray(run.save(1))
    killed_writing("snapshot.json", "cp", run.uri, tmp_path / "to")
    [file] = cli("gc", tmp_path / "to", "--json").json["files"]
    assert file["path"] in cli("gc", tmp_path / "to", "--yes").out
    assert not (tmp_path / "to" / file["path"]).exists()


def test_a_killed_keep_on_s3_loses_its_open_uploads_too(cli, s3, prefix, s3_run, proxy):
    name = s3_run.save(1, trainer_files(1, BLOCK + 1))
    before = s3_run.contents()
    killed_at(proxy.hold("PUT", "model.safetensors"), proxy, "keep", s3.uri(prefix, proxy.port))
    assert len(cli("gc", s3_run.uri, "--yes", "--json").json["uploads"]) == 1
    assert s3_run.contents() == before
    assert s3_run.remote.backend.parts.open_uploads(f"kept/step-1/{name}/checkpoint/model.safetensors") == []


def test_what_another_machine_left_is_collected_once_it_has_been_silent_for_long(cli, run):
    name = run.save(1, trainer_files(1) | {OLD_STYLE: b"a file of the checkpoint"})
    run.remote.write(f"notes/{OLD_STYLE}", b"not ours")
    run.remote.write(f"kept/without-its-manifest/{name}/checkpoint/model.safetensors", b"maybe the last copy")
    before = run.contents()
    run.remote.write(f"kept/far/{name}/.{'0' * 16}-1-copying.tmp", b"")
    run.remote.write(f"kept/old/{name}/checkpoint/{OLD_STYLE}", b"half")
    run.remote.write(f"{name}/{OLD_STYLE}", b"half")
    assert "nothing to collect" in cli("gc", run.uri, "--yes").err
    age(run.uri)
    assert cli("gc", run.uri, "--yes").code == 0
    assert run.contents() == before


def test_gc_spares_a_copy_that_is_under_way(any_run, tmp_path):
    source = Run(tmp_path / "source-run", tmp_path)
    source.save(1, trainer_files(1, BLOCK + 1))
    source.restart()  # which makes an unfinished folder of the first attempt look abandoned
    to, found = CheckpointStore(any_run.uri), []
    CheckpointStore(source.uri).copy(
        to, progress=lambda size: found.extend(to.collect_garbage(quick=q) for q in (False, True))
    )
    assert found and not any(found)
    assert any_run.contents() == source.contents()


def test_a_long_copy_renews_its_marker(run, monkeypatch):
    run.save(1, {"only": b"file"})
    store, found, marker = CheckpointStore(run.uri), [], "*-copying.tmp"
    monkeypatch.setattr(replica, "_RENEWAL", -1)
    store.keep(store.get(), progress=lambda size: (found.append(store.collect_garbage()), age(run.uri, marker)))
    assert len(found) > 1 and not any(found)


def test_a_copy_reads_bytes_in_proportion_to_the_number_of_checkpoints(run, tmp_path, monkeypatch):
    def counting(self, key, limit):
        sizes.append(len((data := read(self, key, limit)) or b""))
        return data

    read, names, totals, sizes = Remote.read, [], [], []
    monkeypatch.setattr(Remote, "read", counting)
    for count in (10, 40):
        names += [run.save(step, {"x": b"1"}) for step in range(len(names), count)]
        run.tell_ray(*names)
        sizes.clear()
        CheckpointStore(run.uri).copy(tmp_path / str(count))
        totals.append(sum(sizes))
    assert totals[1] < 4.2 * totals[0]
