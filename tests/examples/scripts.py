"""Runs the example scripts and reads what they print and write."""

import os
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from tools import PROJECT_ROOT


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str

    def succeeded(self):
        assert self.status == 0, self.stdout + self.stderr
        return self.stdout

    def assert_blames(self, argument, words):
        message = self.stderr.splitlines()[-1]
        assert self.status == 2, self.stderr
        assert f"error: argument {argument}: " in message
        assert words in message
        assert "Traceback" not in self.stderr


def command_line(script, arguments):
    return [str(word) for word in (PROJECT_ROOT / "examples" / script, *arguments)]


def run(script, *arguments, cwd, **variables):
    """In a new interpreter, which has to find the checkout by itself."""
    env = os.environ | {name: str(value) for name, value in variables.items()}
    folders = [os.path.abspath(folder) for folder in env.get("PYTHONPATH", "").split(":") if folder]
    env["PYTHONPATH"] = ":".join(folder for folder in folders if folder != str(PROJECT_ROOT))
    if env.get("LTX_KERNELS_BUILD"):
        env["LTX_KERNELS_BUILD"] = os.path.abspath(env["LTX_KERNELS_BUILD"])
    command = [sys.executable, *command_line(script, arguments)]
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    return Result(process.returncode, process.stdout, process.stderr)


def run_here(script, *arguments):
    """As the main program of this interpreter, which saves seconds of imports."""
    argv, stdout, stderr, status = command_line(script, arguments), StringIO(), StringIO(), 0
    with (
        patch.object(sys, "argv", argv),
        patch.object(sys, "path", list(sys.path)),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            runpy.run_path(argv[0], run_name="__main__")
        except SystemExit as stop:
            status = stop.code
    return Result(status, stdout.getvalue(), stderr.getvalue())


def figure(output, label):
    """The first number on the line that starts with `label`."""
    return float(re.search(rf"^{label} +([\d.]+)", output, re.MULTILINE)[1])


def read_video(path):
    """RGB `[frames, height, width, 3]`, and the frame rate."""
    try:
        import imageio_ffmpeg
    except ImportError:
        return _read_with_opencv(path)
    stream = imageio_ffmpeg.read_frames(str(path))
    header = next(stream)
    width, height = header["size"]
    frames = np.frombuffer(b"".join(stream), np.uint8).reshape(-1, height, width, 3)
    return frames.astype(float), header["fps"]


def _read_with_opencv(path):
    import cv2

    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.array(frames, float), capture.get(cv2.CAP_PROP_FPS)
