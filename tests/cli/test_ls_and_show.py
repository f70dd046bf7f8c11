from dataclasses import replace
from datetime import datetime, timedelta, timezone

from ray_ckpt_bridge.core import manifest as manifests
from ray_ckpt_bridge.core.errors import StorageError
from ray_ckpt_bridge.store.backends.filesystem import FilesystemBackend
from tests.cli.runs import Run
from tests.store.saving import trainer_files


def evaluated(step, loss):
    return {
        "metrics": {"loss": 1.5, "eval_loss": loss, "eval_runtime": 3.0},
        "metric_steps": {"loss": step, "eval_loss": step, "eval_runtime": step},
        "ranking": {"key": "eval_loss", "mode": "min"},
        "time": (datetime.now(timezone.utc) - timedelta(hours=3, minutes=10)).isoformat(),
    }


def test_ls_lists_oldest_first_with_marks(cli, any_run):
    any_run.save(10, **evaluated(10, 0.25))
    any_run.save(20, **evaluated(20, 0.5))
    any_run.abandon(30)

    listed = cli("ls", any_run.uri, "--json").json
    assert [(row["step"], row["status"], row["latest"], row["best"]) for row in listed] == [
        (10, "committed", False, True),
        (20, "committed", True, False),
        (30, "incomplete", False, False),
    ]
    assert listed[0]["size"] == sum(map(len, trainer_files(10).values()))

    code, out, err = cli("ls", any_run.uri)
    assert (code, err) == (0, "")
    assert [" ".join(line.split()) for line in out.splitlines()] == [
        "STEP AGE SIZE LAYOUT MARKS METRICS",
        "10 3h 1.3 kB ddp best eval_loss=0.25 loss=1.5",
        "20 3h 1.3 kB ddp latest eval_loss=0.5 loss=1.5",
        "30 - - - incomplete",
    ]


def test_latest_follows_the_attempt_and_not_the_step(cli, run):
    run.save(20)
    run.restart()
    run.save(10)
    assert [(row["step"], row["latest"]) for row in cli("ls", run.uri, "--json").json] == [(20, False), (10, True)]


def test_ls_does_not_credit_a_checkpoint_with_an_earlier_evaluation(cli, run):
    run.save(20, **evaluated(10, 0.25))
    assert cli("ls", run.uri).out.splitlines()[1].split()[-2:] == ["latest", "loss=1.5"]


def test_json_stays_strict_when_a_loss_is_nan(cli, run):
    run.save(1, metrics={"loss": float("nan")})
    assert cli("ls", run.uri, "--json").json[0]["metrics"] == {"loss": "nan"}


def test_ls_marks_damage_and_says_why(cli, run):
    run.save(1)
    name = run.save(2)
    run.remote.write(f"{name}/manifest.json", b"{")
    code, out, err = cli("ls", run.uri)
    assert code == 0
    assert [line.split()[-1] for line in out.splitlines()[1:]] == ["latest", "damaged"]
    assert f"{name}/manifest.json" in err


def test_a_run_that_has_yet_to_save_is_empty_and_not_missing(cli, any_run):
    any_run.restart()
    outcome = cli("ls", any_run.uri, "--json")
    assert outcome.steps == []
    assert "no checkpoint yet" in outcome.err
    cli("show", any_run.uri).fails(3, "no committed checkpoint yet")


def test_ls_of_a_storage_path_lists_its_runs(cli, s3, tmp_path):
    storage = s3.new_prefix()
    sft, fresh, broken, old = (Run(s3.uri(f"{storage}/{name}"), tmp_path) for name in ("sft", "fresh", "bad", "old"))
    sft.save(1)
    sft.save(2)
    fresh.restart()
    broken.remote.write(f"{broken.save(1)}/manifest.json", b"")
    old.tell_ray(old.save_as_ray_does(7)[0])
    s3.write(f"{storage}/datasets/train.json", b"")
    s3.write(f"{storage}/README", b"")

    listed = cli("ls", s3.uri(storage), "--json").json
    assert [(row["name"], row["checkpoints"], row["step"], bool(row["problem"])) for row in listed] == [
        ("bad", 1, None, True),
        ("fresh", 0, None, False),
        ("old", 1, 7, False),
        ("sft", 2, 2, False),
    ]
    assert cli("ls", s3.uri(storage)).out.splitlines()[-1].split()[:3] == ["sft", "2", "2"]


def test_ls_reads_a_run_of_rays_own_callback(cli, any_run):
    first, _ = any_run.save_as_ray_does(5, log_history=[{"loss": 0.75, "step": 5}])
    second, _ = any_run.save_as_ray_does(10, best_model_checkpoint="out/checkpoint-5")
    any_run.save_as_ray_does(15)  # the job died before Ray registered it
    any_run.tell_ray(first, second)
    rows = [line.split() for line in cli("ls", any_run.uri).out.splitlines()[1:]]
    assert [[row[0], *row[5:]] for row in rows] == [
        ["5", "best,unverified", "loss=0.75"],
        ["10", "latest,unverified"],
        ["15", "incomplete"],
    ]
    assert {file["rank"] for file in cli("show", any_run.uri, "--json").json["files"]} == {None}


def test_a_train_v1_run_is_found_in_its_trial_folder(cli, run, tmp_path):
    run.remote.write("trainer.pkl", b"")
    run.remote.write(".validate_storage_marker", b"")
    run.save_as_ray_does(4, "TorchTrainer_a/checkpoint_000000")
    assert cli("ls", run.uri, "--json").steps == [4]
    assert cli("ls", tmp_path / "storage", "--json").steps == [4]
    assert cli("show", run.uri, "--json").json["step"] == 4

    run.save_as_ray_does(6, "TorchTrainer_b/checkpoint_000000")
    assert [row["name"] for row in cli("ls", run.uri, "--json").json] == ["TorchTrainer_a", "TorchTrainer_b"]
    cli("show", run.uri).fails(3, "TorchTrainer_a, TorchTrainer_b")


def test_ls_names_the_exports(cli, run):
    run.save(1)
    run.export("merged", {"model.safetensors": b"w"})
    assert "Exports: merged" in cli("ls", run.uri).err


def test_show_gives_files_writers_versions_and_arguments(cli, any_run):
    name = any_run.save(10, world_size=4, versions={"torch": "2.9.0"}, arguments={"learning_rate": 3e-4})
    any_run.save(20)
    key = f"{name}/manifest.json"
    manifest = manifests.loads(any_run.remote.read(key, 1 << 20), key)
    files = [replace(entry, rank=3) if entry.path == "optimizer.pt" else entry for entry in manifest.files]
    any_run.remote.write(key, manifests.dumps(replace(manifest, files=files)))

    shown = cli("show", any_run.uri, "--step", 10, "--json").json
    assert {"path": "optimizer.pt", "size": 300, "rank": 3} in shown["files"]
    assert (shown["name"], shown["world_size"], shown["versions"]) == (name, 4, {"torch": "2.9.0"})
    lines = {" ".join(line.split()) for line in cli("show", any_run.uri, "--step", 10).out.splitlines()}
    assert {"optimizer.pt 300 B 3", "torch 2.9.0", "learning_rate 0.0003", "Layout ddp, 4 ranks"} <= lines
    assert cli("show", any_run.uri, "--json").json["step"] == 20


def test_step_zero_is_a_step(cli, run):
    run.save(0)
    run.save(5)
    assert cli("show", run.uri, "--step", 0, "--json").json["step"] == 0
    assert cli("verify", run.uri, "--step", 0, "--json").steps == [0]
    cli("show", run.uri, "--step", 0, "--best").fails(2, "only one")


def test_a_newer_format_asks_for_an_upgrade(cli, run):
    run.remote.write(f"{run.save(1)}/manifest.json", b'{"format": 99}')
    cli("ls", run.uri).fails(6, "Upgrade")


def test_a_closed_folder_does_not_hide_the_runs_beside_it(cli, run, tmp_path, monkeypatch):
    run.save(1)
    (tmp_path / "storage" / "lost+found").mkdir()
    children = FilesystemBackend.children

    def refuse(self, folder):
        if self.uri(folder).endswith("lost+found"):
            raise StorageError("Could not list lost+found.")
        return children(self, folder)

    monkeypatch.setattr(FilesystemBackend, "children", refuse)
    outcome = cli("ls", tmp_path / "storage", "--json")
    assert (outcome.steps, outcome.err) == ([1], "warning: Could not list lost+found.\n")


def test_an_outage_does_not_shorten_the_list_of_runs(cli, s3, s3_run, prefix, proxy, impatient):
    s3_run.save(1)
    proxy.inject("503", "GET", when=lambda request: request.query.get("prefix") == f"{prefix}/", times=None)
    cli("ls", s3.uri(prefix.removesuffix("/run"), proxy.port)).fails(4, "503")
