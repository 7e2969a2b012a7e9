"""The parser that `kernels` shares with the Hub builder finds nothing to upgrade in a manifest."""

from pathlib import Path

import pytest

from tests.packaging.toy_project import FILES
from tools import PROJECT_ROOT

Build = pytest.importorskip("kernels._rust", reason="needs the parser of kernels 0.19").Build


@pytest.mark.parametrize(
    "manifest", [(PROJECT_ROOT / "build.toml").read_text(), FILES["build.toml"]], ids=["project", "toy"]
)
def test_manifest_is_of_the_current_edition(
    manifest: str, tmp_path: Path, capfd: pytest.CaptureFixture[str]
) -> None:
    (tmp_path / "build.toml").write_text(manifest)
    Build.open(tmp_path)
    assert capfd.readouterr().err == ""  # It only warns of an old edition, which the builder refuses.
