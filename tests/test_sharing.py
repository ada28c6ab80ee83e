"""A run copies only what its author would publish, and fingerprints the rest."""

import json
import shutil
import subprocess

import pytest
from labs import evaluated, files_in, lab, task, train, write
from runs import cli, printed_config, rows, scanrl_command, summary

import scanrl

LONGER = "train.max_epochs=4"
SECRET = "hunter2-sesame"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reading(*names):
    """A task that pays the total length of some files."""
    return task("self.pay", start=f"self.pay = sum(len((HERE / x).read_text()) for x in {names})")


def copied(run):
    return {name.rpartition("/")[2] for name in files_in(run / "project")}


def has(run, text):
    return [name for name, content in files_in(run).items() if text.encode() in content]


def refusal(*words):
    done = scanrl_command(*words)
    assert done.returncode == 2, done.stderr
    return done.stderr


def test_only_what_git_tracks_or_the_config_lists_is_copied(tmp_path, capsys):
    private = ["tokens.json", "env.production", "login.xml", "notes.txt", ".env"]
    files = dict.fromkeys(private, f"<a>{SECRET}</a>") | {"tracked.txt": "a", "levels/a.txt": "b"}
    names = [*files, "to_hidden.txt", "to_untracked.txt"]
    folder = lab(tmp_path / "lab", files | {"job.py": reading(*names)})
    (folder / "to_hidden.txt").symlink_to(".env")
    (folder / "to_untracked.txt").symlink_to("notes.txt")
    for words in (["init"], ["add", "tracked.txt", "to_hidden.txt", "to_untracked.txt", ".env"]):
        subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)
    run = train("lab/c.yaml", "log.store_files=[levels/*.txt, absent]")
    assert copied(run) == {"job.py", "tracked.txt", "a.txt"} and not has(run, SECRET)
    said = capsys.readouterr().err
    assert "not copied: lab/login.xml, lab/notes.txt" in said and "no file matches absent" in said
    write(folder, {".env": "renewed", "tokens.json": "renewed"})
    assert summary(train("lab/c.yaml", LONGER, resume=True))["epoch"] == 4


@pytest.mark.parametrize("named", [None, "{}/data/pay.txt", "lab/data/pay.txt"])
def test_a_file_that_is_not_copied_must_stay_as_it_was(named, tmp_path):
    job = task("self.pay", start="self.pay = len(open(sheet or HERE / 'data/pay.txt').read())")
    folder = lab(tmp_path / "lab", {"job.py": job, "data/pay.txt": "abc"})
    words = [f"env.env_kwargs.sheet={named.format(folder)}"] if named else []
    run = train("lab/c.yaml", *words)
    assert "pay.txt" not in copied(run)
    write(folder, {"job.py": "raise SystemExit"})  # the run's own code still finds the file
    assert evaluated(run) == 3 and rows(train(run, LONGER, resume=True))[-1]["eval_return"] == 3
    write(folder, {"data/pay.txt": "abd", "other.txt": "four"})
    assert "pay.txt has changed" in refusal("eval", run)
    with pytest.raises(scanrl.InputError, match=r"pay.txt: has changed"):
        train(run, "train.max_epochs=6", resume=True)
    other = scanrl_command("eval", run, f"env.env_kwargs.sheet={folder}/other.txt", "--json")
    assert json.loads(other.stdout)["mean"] == 4
    assert scanrl_command("export", run, "--out", "p.jax").returncode == 0
    assert scanrl.load_policy(run)([0.0]) == 0


COUNTING = task("self.pay", "import os", "self.pay = float(len(os.listdir(sheet)))")


@pytest.mark.parametrize("change", [{"b/weights": "new"}, {"added": ""}])
@pytest.mark.parametrize("place", ["{}/rival", "rival"])
def test_a_folder_is_fingerprinted_like_a_file(change, place, tmp_path):
    lab(tmp_path, {"job.py": COUNTING, "rival/a": "", "rival/b/weights": SECRET})
    named = f"env.env_kwargs.sheet={place.format(tmp_path)}"
    run = train("c.yaml", named)
    assert evaluated(run) == 2 and not has(run, SECRET)
    write(tmp_path / "rival", change)
    assert "rival has changed" in refusal("eval", run)
    with pytest.raises(scanrl.InputError, match="rival: has changed"):
        train("c.yaml", named, LONGER, resume=True)


@pytest.mark.parametrize("place", ["{}/levels", "levels"])
def test_a_listed_folder_is_copied_whole(place, tmp_path):
    lab(tmp_path, {"job.py": COUNTING, "levels/a": "", "levels/b": ""})
    words = f"env.env_kwargs.sheet={place.format(tmp_path)}", "log.store_files=levels"
    train("c.yaml", *words)
    run = train("c.yaml", *words, LONGER, resume=True)
    shutil.rmtree(tmp_path / "levels")
    assert evaluated(run) == 2 and summary(train(run, "train.max_epochs=6", resume=True))


def test_a_folder_that_the_run_writes_in_is_no_input(tmp_path):
    def simulator(rows):
        subprocess.run(["touch", f"out/{rows[0]['step']}"], check=True)

    lab(tmp_path, {"out/earlier": ""})
    train("c.yaml", "env.env_kwargs.sheet=out", callback=simulator)
    run = train("c.yaml", "env.env_kwargs.sheet=out", LONGER, resume=True, callback=simulator)
    assert evaluated(run) == 2


NEEDING = task("self.pay", start="self.pay = float(len(sheet['api_key']))")


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (f"env.env_kwargs.sheet.api_key={SECRET}", "???"),
        (f"env.env_kwargs={{sheet: {{api_key: '{SECRET}', pad_token: 0}}}}", "???"),
        ("env.env_kwargs.sheet.api_key=${oc.env:LAB_KEY}", "${oc.env:LAB_KEY}"),
        (f"env.env_kwargs.sheet.api_key=${{oc.env:UNSET,{SECRET}}}", "${oc.env:UNSET}"),
    ],
)
def test_a_secret_is_written_nowhere_and_is_asked_for_again(given, stored, tmp_path, monkeypatch):
    lab(tmp_path, {"job.py": NEEDING})
    monkeypatch.setenv("LAB_KEY", SECRET)
    monkeypatch.setattr("sys.orig_argv", ["scanrl", given])
    copy = "env.env_kwargs.sheet.url=https://example.com/?k=${env.env_kwargs.sheet.api_key}"
    run = train("c.yaml", given, copy, "log.backend=tensorboard")
    assert rows(run)[-1]["eval_return"] == len(SECRET) and not has(run, SECRET)
    assert printed_config("c.yaml", given)["env"]["env_kwargs"]["sheet"]["api_key"] == stored
    monkeypatch.delenv("LAB_KEY")
    assert scanrl.load_policy(run)([0.0]) == 0
    assert scanrl_command("export", run, "--out", "p.jax").returncode == 0
    assert "sheet.api_key is a secret" in refusal("eval", run)
    assert "sheet.api_key: " in refusal("train", "--config", run, LONGER, "--resume")

    monkeypatch.setenv("LAB_KEY", "renewed"), monkeypatch.setenv("UNSET", "renewed")
    again = [f"env.env_kwargs.sheet.{x}=renewed" for x in ("api_key", "url") if stored == "???"]
    done = scanrl_command("eval", run, "--json", *again)
    assert json.loads(done.stdout)["mean"] == 7 and "key=renewed" not in done.stdout
    assert rows(train(run, LONGER, *again, resume=True))[-1]["eval_return"] == 7
    assert not has(run, "renewed")


@pytest.mark.slow
def test_nor_does_a_study_or_a_logger_write_one(tmp_path):
    lab(tmp_path, {"job.py": NEEDING})
    words = [f"env.env_kwargs.sheet.api_key={SECRET}", "sweep.env.num_envs=[2,4]"]
    done = cli("train", "--config", "c.yaml", *words, "log.backend=[wandb,swanlab]")
    assert done.returncode == 0 and SECRET not in done.stdout + done.stderr, done.stderr
    assert not has(tmp_path / "runs", SECRET)


def test_an_environment_variable_is_a_reference_like_any_other(monkeypatch):
    monkeypatch.setenv("STEPS", "4096")
    words = ["train.total_timesteps=${oc.env:STEPS}", "log.name=${oc.env:UNSET,a}_${seed}"]
    config = printed_config("ppo/cartpole", *words)
    assert (config["train"]["total_timesteps"], config["log"]["name"]) == (4096, "a_0")


@pytest.mark.parametrize("copy", ["runs/copy", "other/run"])
def test_resuming_a_copy_leaves_the_originals_checkpoints_alone(copy, tmp_path):
    lab(tmp_path)
    run = train("c.yaml", "train.save_dir=saves")
    before, copy = files_in(tmp_path / "saves" / "run"), shutil.copytree(run, tmp_path / copy)
    words = "train.save_dir=saves", f"log.log_dir={copy.parent}", f"log.name={copy.name}"
    for epochs in (4, 6):
        train("c.yaml", *words, f"train.max_epochs={epochs}", resume=True)
    assert (
        files_in(tmp_path / "saves" / "run") == before and len(list(tmp_path.glob("saves/*"))) == 2
    )
    assert [scanrl.load_policy(x).value([0.0]) for x in (run, copy)] == [2, 6]


def test_a_copy_keeps_its_own_weights_when_the_original_trains_on(tmp_path):
    lab(tmp_path)
    copy = shutil.copytree(train("c.yaml", "train.save_dir=saves"), tmp_path / "copy")
    train("c.yaml", "train.save_dir=saves", LONGER, resume=True)
    assert scanrl.load_policy(copy).value([0.0]) == 2


def test_an_output_replaces_the_old_one_whole_or_not_at_all(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    run = train(lab(tmp_path, {"out/p.jax": "good", "out/t.md": "good"}) / "c.yaml")
    monkeypatch.setattr("os.fsync", full)
    assert "No space" in refusal("export", run, "--out", "out/p.jax")
    assert "No space" in refusal("report", run, "--out", "out/t.md")
    assert files_in(tmp_path / "out") == {"p.jax": b"good", "t.md": b"good"}
