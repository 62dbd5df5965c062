"""A run's finished export leaves the store here, as a verified copy or as one commit on the Hub."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from posttrain import __version__
from posttrain.report.card import read_warnings
from posttrain.store.runs import Run
from posttrain.utils.errors import InputError, PosttrainError, StepError
from posttrain.utils.files import hash_file, staged_folder

# Loaders read these files, so one that is left from an earlier upload could be loaded in place of the new ones.
LOADER_PATTERNS = (
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*", "adapter_config.json", "adapter_model.*"),
    *("chat_template.*", "generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "*processor_config.json"),
)
LOGIN_ADVICE = "Log in with `hf auth login`, or export HF_TOKEN, with a token that may write."


@dataclass(frozen=True)
class ExportedModel:
    folder: Path
    hashes: dict[str, str]
    lacks_release: bool
    """This is true if a later card, with the release evaluation's scores, is still to come."""

    @classmethod
    def of(cls, run: Run) -> "ExportedModel":
        lock = run.read_lock()
        done, cards = run.store.finished(lock.steps), [step for step in lock.steps if step.kind == "card"]
        if not (finished := [step for step in cards if step.id in done]):
            raise InputError(
                f"The run '{run.name}' has no finished export with a model card. `make export`, or `posttrain run "
                "RECIPE --until export`, makes one and reuses what is done. `posttrain status` shows what is left."
            )
        latest = finished[-1]
        hashes = {Path(name).name: file.sha256 for name, file in done[latest.id].files.items()}
        return cls(run.store.folder(latest.id) / "model", hashes, latest is not cards[-1])

    @property
    def warnings(self) -> list[str]:
        early = ["The release evaluation has not finished, so the card lacks its scores."] if self.lacks_release else []
        return [*read_warnings(self.folder), *early]

    def verify(self, name: str, copy: Path | None = None) -> None:
        if hash_file(copy or self.folder / name) != self.hashes[name]:
            raise StepError(f"{self.folder / name} changed after it was exported. Run again with --rerun export.")

    def staged(self, out: Path) -> AbstractContextManager[Path]:
        """Return a folder with room for the model, which becomes `out` on success."""
        if out.exists() and not (out.is_dir() and not any(out.iterdir())):
            raise InputError(f"{out} exists and is no empty folder. Remove it, or choose another with --out.")
        if out.resolve() == Path.cwd():
            raise InputError("The export would take the place of the current folder. Name a new one with --out.")
        return staged_folder(out, sum((self.folder / name).stat().st_size for name in self.hashes))

    def copy_to(self, out: Path, show: Callable[[str], None]) -> None:
        """Copy and verify every file. `out` appears whole or not at all."""
        with self.staged(out) as partial:
            for name in self.hashes:
                show(name)
                self.verify(name, shutil.copyfile(self.folder / name, partial / name))


def check_repository_name(repository: str) -> None:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    with suppress(HFValidationError):
        validate_repo_id(repository)
        if re.fullmatch(r"[\w.-]+/[\w.-]+", repository, re.ASCII):
            return
    raise InputError("The second argument names a repository as OWNER/NAME, in letters, digits, '-', '_' and '.'.")


def upload(files: list[Path], repository: str, public: bool) -> tuple[str, list[str]]:
    """Return the URL of the new commit, and the files of an earlier upload that it removed."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

    if not (token := get_token()):
        raise InputError(f"There is no token for the Hub. {LOGIN_ADVICE}")
    if not re.fullmatch(r"[!-~]+", token):  # An error about a bad header would quote it.
        raise InputError(f"The token for the Hub holds a space or a letter that no token has. {LOGIN_ADVICE}")
    api, names = HfApi(token=token), {path.name for path in files}
    with _hub_errors(repository, token):
        before = _open_repository(api, repository, public)
        leftovers = sorted(name for name in _file_names(before) - names if "/" not in name)
        stale = [name for name in leftovers if any(fnmatch(name, pattern) for pattern in LOADER_PATTERNS)]
        commit = api.create_commit(
            repository,
            [*(CommitOperationAdd(path.name, path) for path in files), *map(CommitOperationDelete, stale)],
            commit_message=f"Upload with posttrain {__version__}",
            parent_commit=before.sha,  # Else the list of stale files could be out of date.
        )
        if lacking := sorted(names - _file_names(api.model_info(repository, revision=commit.oid))):
            raise StepError(f"The Hub left {lacking[0]} out of the commit. Check the .gitignore of {repository}.")
    return commit.commit_url, stale


def _file_names(info: Any) -> set[str]:
    return {file.rfilename for file in info.siblings or []}


def _open_repository(api: Any, repository: str, public: bool) -> Any:
    """Create the repository if needed. Its visibility is never changed, since that affects earlier commits too."""
    api.create_repo(repository, private=not public, exist_ok=True)
    info = api.model_info(repository)
    if not info.private and not public:
        raise InputError(f"{repository} is public, so nothing was uploaded. Give --public, or choose another name.")
    if info.private and public:
        raise InputError(
            f"{repository} is private, and making it public would publish its earlier commits too. Upload without "
            "--public and change its visibility on the Hub, or choose another name."
        )
    return info


@contextmanager
def _hub_errors(repository: str, token: str) -> Iterator[None]:
    """Turn the Hub client's errors into messages that name the cause and never quote the token."""
    from httpx import HTTPStatusError, TransportError
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except PosttrainError:
        raise
    except TransportError as error:
        raise StepError(
            f"The Hub cannot be reached ({type(error).__name__}). Run this again on a machine with a network, such as "
            "a login node."
        ) from None
    except Exception as error:  # The client and its storage backends raise many kinds.
        status = error.response.status_code if isinstance(error, HfHubHTTPError | HTTPStatusError) else None
        denied = status in (401, 403, 404)
        fallback = f"status {status}" if denied else str(error) or type(error).__name__
        cause = getattr(error, "server_message", None) or fallback
        cause = " ".join(cause.replace(token, "***").split()).rstrip(".")
        if denied:
            raise InputError(
                f"The Hub gave no access to {repository}: {cause}. Check the owner. {LOGIN_ADVICE}"
            ) from None
        raise StepError(f"The upload to {repository} did not finish: {cause}. It is safe to run again.") from None
