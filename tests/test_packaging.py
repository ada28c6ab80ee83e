"""The wheel, and the promise that public names stay."""

import shutil
import subprocess
import sys
import zipfile

from runs import ROOT, TINY, finish, start

import scanrl

PUBLIC = (
    "About BaseConfig BufferState Conv Dense Env EnvState EpisodeBuffer InputError Mean Metrics "
    "Moments Policy Population ReplayBuffer Round ScanrlError State Total Transition build "
    "device_count device_mean load_algorithm load_policy main minibatches option run_epochs "
    "side_by_side train fori_loop "
    "Roles Teacher "
    "Categorical Gaussian Key Mask Needs Obs Params RunConfig Scalar discounted_sums map_ensemble "
    "map_rollout run_updates scan NatureCNN Task load_metrics flatten precision "
    "as_grids make_train next_values GRU gradient Memory MinGRU Transformer"
)


def test_no_public_name_is_lost_or_undocumented():
    manual = (ROOT / "docs" / "python.md").read_text()
    assert set(PUBLIC.split()) == set(scanrl.__all__) <= set(dir(scanrl))
    assert [name for name in scanrl.__all__ if f"`{name}" not in manual] == []


def test_the_wheel_holds_one_package_and_trains_from_any_folder(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "benchmarks", "tests")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source]
    subprocess.run(build, check=True, timeout=300)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"scanrl"}
    for folder, inside in (
        ("src/scanrl", ""),
        ("algos", "algos"),
        ("envs", "envs"),
        ("configs", "configs"),
    ):
        files = [p for p in (source / folder).rglob("*") if p.suffix in (".py", ".yaml")]
        assert all(
            (site / "scanrl" / inside / p.relative_to(source / folder)).exists() for p in files
        )
    script = f"import scanrl; scanrl.train('ppo/cartpole', {TINY['ppo'][1]});"
    script += "print(scanrl.load_algorithm('ppo').__file__)"
    result = finish(start("-c", script, cwd=tmp_path, env={"PYTHONPATH": str(site)}))
    assert result.stdout.strip() == str(site / "scanrl" / "algos" / "ppo.py"), result.stderr
