import pytest

from tests.packaging.stand_in_builder import write_bundle
from tests.packaging.stand_in_hub import StandInHub
from tools.local import use_local_build


@pytest.fixture
def hub(tmp_path):
    with StandInHub(tmp_path / "hub") as server:
        yield server


@pytest.fixture
def bundle(k, tmp_path):
    """The local build, laid out as the Nix build's result."""
    build = use_local_build()
    write_bundle(build.parent if (build / "metadata.json").exists() else build, tmp_path / "bundle")
    return tmp_path / "bundle"
