"""The package as a user meets it, on a stand-in Hub. `make test-old-pair` runs this on kernels 0.16."""

import json
import re
from pathlib import Path

import kernels
import pytest

from tests.packaging.commands import last_line, needs_module, python
from tests.packaging.stand_in_builder import MANIFEST, upload

REPO_ID = "your-org/ltx-kernels"
# The folder of the release under test, which may lie over the environment's own.
SITE = Path(kernels.__file__).parent.parent

MAIN_JOB = f"""
import kernels, torch

k = kernels.get_kernel("{REPO_ID}", version={MANIFEST.version}, trust_remote_code=True)
x = torch.randn(4, 64, device="cuda" if torch.cuda.is_available() else "cpu")
torch.testing.assert_close(k.rmsnorm(x), x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt())
print(kernels.__file__, k.__file__)
"""


@pytest.fixture
def published(hub, bundle):
    upload(bundle, hub.repos / REPO_ID)
    return hub.repos / REPO_ID


def load(hub, site=SITE, **env):
    """Returns the folder of the variant."""
    hub.requests.clear()
    result = python("-c", MAIN_JOB, cwd=hub.repos, env={**hub.environment, "PYTHONPATH": site, **env})
    loader, package = map(Path, last_line(result).split())
    assert loader.parent.parent == site
    assert package.is_relative_to(hub.environment["HF_HOME"])
    return package.parent


def run_script(name, *arguments, **options):
    """By its entry point, since a script in the environment's bin/ would belong to the release there."""
    main = f"metadata.entry_points(group='console_scripts')['{name}'].load()"
    return python("-c", f"from importlib import metadata; raise SystemExit({main}())", *arguments, **options)


def assert_loads_cold_warm_and_offline(hub, site):
    variant = load(hub, site)
    (binary,) = variant.glob("*.so")
    assert f"build/{variant.name}/{binary.name}" in hub.downloads()
    assert all(name.startswith(f"build/{variant.name}/") for name in hub.downloads())

    assert load(hub, site) == variant
    assert hub.requests
    assert hub.downloads() == set()

    if site == SITE and kernels.__version__.startswith("0.16."):
        # Offline, that release wants the branch's name and all of its files, and caches neither by itself.
        download = ("hf", "download", REPO_ID, "--repo-type=kernel", f"--revision=v{MANIFEST.version}")
        run_script(*download, cwd=hub.repos, env={**hub.environment, "PYTHONPATH": site})
    assert load(hub, site, HF_HUB_OFFLINE=1) == variant
    assert hub.requests == []


def test_cold_warm_and_offline(hub, published):
    assert_loads_cold_warm_and_offline(hub, SITE)


@pytest.mark.slow
def test_cold_warm_and_offline_on_the_newest_release(hub, published, tmp_path):
    python("-m", "pip", "install", "--target", tmp_path / "site", "kernels", cwd=tmp_path)
    assert_loads_cold_warm_and_offline(hub, tmp_path / "site")


@pytest.mark.slow
def test_the_cards_first_example_runs(hub, bundle, tmp_path):
    upload(bundle, hub.repos / MANIFEST.repo_id)
    example = re.search(r"```python\n(.*?)```", (bundle / "CARD.md").read_text(), re.DOTALL)[1]
    script = example + "print(out.shape == q.shape and out.isfinite().all().item())"
    assert (
        last_line(python("-c", script, cwd=tmp_path, env={**hub.environment, "PYTHONPATH": SITE})) == "True"
    )


@pytest.mark.slow
@needs_module("tabulate")
def test_the_cards_benchmark_commands_verify_and_time_every_workload(hub, bundle, tmp_path):
    upload(bundle, hub.repos / MANIFEST.repo_id)
    commands = re.search(r"```sh\npip install .*?\n(.*?)```", (bundle / "CARD.md").read_text(), re.DOTALL)[1]
    download, benchmark = (line.split() for line in commands.splitlines())
    options = {"cwd": tmp_path, "env": {**hub.environment, "PYTHONPATH": SITE}}
    run_script(*download, **options)
    run_script(*benchmark, "--iterations=2", "--warmup=1", "--output=times.json", **options)

    results = json.loads((tmp_path / "times.json").read_text())["results"]
    assert {each["workload"].split(".")[0] for each in results} == {"LTXVideo", "LlamaPrefill", "LlamaDecode"}
    assert all(each["verified"] and each["timingResults"]["mean_ms"] > 0 for each in results)
