"""What the make targets ask of the build, on machines with and without a GPU."""

import sys
from pathlib import Path

import pytest

from tests.packaging.commands import run
from tools import PROJECT_ROOT

STAND_IN_TORCH = """
class cuda:
    is_available = lambda: {capability} is not None
    get_device_capability = lambda: {capability}
"""


@pytest.mark.parametrize(
    ("arguments", "capability", "options"),
    [
        ("demo", None, "--backend cpu"),
        ("demo", (8, 9), "--arch 89 --backend cuda"),
        ("demo", (12, 0), "--arch 120 --backend cuda"),
        ("demo ARCH=75-ptx", (9, 0), "--arch 75-ptx"),
        ("demo BACKEND=cpu", (9, 0), "--backend cpu"),
        ("build", (9, 0), ""),
        ("test", None, ""),
    ],
)
def test_only_the_demo_builds_for_this_machine_alone(
    tmp_path: Path, arguments: str, capability: tuple[int, int] | None, options: str
) -> None:
    (tmp_path / "torch.py").write_text(STAND_IN_TORCH.format(capability=capability))
    command = ("make", "--dry-run", f"PYTHON={sys.executable}", *arguments.split())
    output = run(*command, cwd=PROJECT_ROOT, env={"PYTHONPATH": tmp_path}).stdout
    (build,) = (line for line in output.splitlines() if "-m tools.build" in line)
    assert build.partition("tools.build")[2].strip() == options
