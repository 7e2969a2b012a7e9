"""Finds a checkpoint in a folder, on the Hub or in the Hub's cache, without waiting on a dead network."""

import threading
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from .options import UsageError, summary

HUB_PATIENCE_SECONDS = 5


class CheckpointError(UsageError):
    def __init__(self, problem: str) -> None:
        super().__init__("--model", f"{problem} (--random-weights needs no checkpoint)")
        self.problem = problem


class Checkpoint(NamedTuple):
    location: str  # a folder or a repo id
    description: str

    def load(self, cls: Any, **options: Any) -> Any:
        try:
            return cls.from_pretrained(self.location, **options)
        except (OSError, ValueError, ImportError) as error:
            raise CheckpointError(f"cannot load {self.description}: {summary(error)}") from error


def _hub_problem(url: str) -> str | None:
    if constants.HF_HUB_OFFLINE:
        return "no access to the Hub: HF_HUB_OFFLINE is set"
    answers: list[str | None] = []

    def ask() -> None:
        try:
            get_hf_file_metadata(url, timeout=2 * HUB_PATIENCE_SECONDS)
            answers.append(None)
        except HfHubHTTPError as error:
            answers.append(f"the Hub answers HTTP {error.response.status_code}")
        except Exception as error:  # the classes depend on huggingface_hub's HTTP client
            answers.append(f"no access to the Hub: {summary(error)}")

    # A thread, because a request's timeout does not cover the name lookup.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(HUB_PATIENCE_SECONDS)
    return answers[0] if answers else f"no access to the Hub: no answer in {HUB_PATIENCE_SECONDS} s"


def find_checkpoint(name: str, index_file: str) -> Checkpoint:
    """`index_file` is one that every checkpoint of the wanted kind has."""
    if Path(name).exists():
        if not Path(name, index_file).is_file():
            raise CheckpointError(f"{name} is not a folder with a {index_file}")
        return Checkpoint(name, name)
    try:
        url = hf_hub_url(name, index_file)
    except HFValidationError:
        raise CheckpointError(f"{name} is neither a folder nor a Hub repo id") from None
    problem = _hub_problem(url)
    if problem is None:
        return Checkpoint(name, name)
    cached = try_to_load_from_cache(name, index_file)
    if not isinstance(cached, str):
        raise CheckpointError(f"cannot get {index_file} of {name}: {problem}")
    # By its folder: given a repo id, transformers asks the Hub for adapters despite `local_files_only`.
    return Checkpoint(str(Path(cached).parent), f"{name}, from the cache ({problem})")
