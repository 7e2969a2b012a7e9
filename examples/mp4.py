"""Writes mp4 files with imageio's ffmpeg or, where that is missing, with OpenCV."""

import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import numpy as np

from .options import UsageError, summary

# Frames are uint8 RGB, [frames, height, width, 3].
Writer = Callable[[Path, np.ndarray, int], None]


def _write_with_ffmpeg(path: Path, frames: np.ndarray, fps: int) -> None:
    height, width = frames.shape[1:3]
    # An absolute path, which ffmpeg cannot take for an option or a protocol.
    stream = import_module("imageio_ffmpeg").write_frames(
        str(path.absolute()), (width, height), fps=fps, quality=7
    )
    stream.send(None)
    for frame in frames:
        stream.send(frame.tobytes())
    stream.close()


def _write_with_opencv(path: Path, frames: np.ndarray, fps: int) -> None:
    cv2 = import_module("cv2")
    height, width = frames.shape[1:3]
    writer = cv2.VideoWriter(str(path.absolute()), cv2.VideoWriter_fourcc(*"mp4v"), fps, (width, height))
    if not writer.isOpened():
        raise OSError(f"OpenCV cannot encode {path}")
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()


def find_writer() -> Writer:
    """Tries each on a blank clip, since one that imports may still lack its encoder."""
    problems = []
    for writer in (_write_with_ffmpeg, _write_with_opencv):
        with tempfile.TemporaryDirectory() as folder:
            trial = Path(folder, "trial.mp4")
            try:
                writer(trial, np.zeros((1, 32, 32, 3), np.uint8), 25)
                if trial.stat().st_size:
                    return writer
            except (ImportError, OSError, RuntimeError) as error:
                problems.append(summary(error))
    raise UsageError(
        "--output", f"nothing here can write an mp4: `pip install imageio-ffmpeg` ({'; '.join(problems)})"
    )


def output_paths(output: Path, count: int) -> list[Path]:
    """One path a video, each checked to be writable. Files that exist are left as they are."""
    if output.suffix.lower() != ".mp4":
        raise UsageError("--output", f"must end in .mp4, got {output}")
    paths = [output] if count == 1 else [output.with_stem(f"{output.stem}-{index}") for index in range(count)]
    for path in paths:
        try:
            existed = path.is_symlink() or path.exists()
            path.open("ab").close()
        except OSError as error:
            raise UsageError("--output", f"cannot write {path}: {error.strerror}") from error
        if not existed:
            path.unlink()
    return paths
