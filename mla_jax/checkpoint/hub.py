"""A checkpoint's files on the Hugging Face hub, and why one could not be had."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path


# Both are a FileNotFoundError too, since callers catch that for any file that the hub did not give.
class HubRefusedError(PermissionError, FileNotFoundError):
    pass


class HubUnreachableError(ConnectionError, FileNotFoundError):
    pass


@dataclasses.dataclass(frozen=True)
class Hub:
    """Downloads each file when it is first asked for, with the hub's own progress bar."""

    repo_id: str
    snapshot: Path  # the cache's folder for one commit, which it is named after

    def __str__(self) -> str:
        return f"the hub repository {self.repo_id}"

    def find(self, name: str) -> Path | None:
        """None only if the hub says, or has said, that there is no such file."""
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        commit = self.snapshot.name
        try:
            return _download(self.repo_id, name, commit)
        except HubUnreachableError:
            if try_to_load_from_cache(self.repo_id, name, revision=commit) is _CACHED_NO_EXIST:
                return None
            raise

    def is_on_disk(self, name: str) -> bool:
        return (self.snapshot / name).is_file()

    def names(self) -> list[str]:
        import huggingface_hub

        with _naming_the_cause(f"the list of files of {self.repo_id}"):
            return huggingface_hub.list_repo_files(self.repo_id, revision=self.snapshot.name)


def open_hub(repo_id: str, revision: str | None, first_file: str) -> Hub:
    """Every file then comes from the commit of the first, even if the branch moves meanwhile."""
    try:
        path = _download(repo_id, first_file, revision)
    except FileNotFoundError as error:
        raise type(error)(f"{repo_id} is not a folder, and {error}") from error.__cause__
    if path is None:
        raise FileNotFoundError(f"the hub repository {repo_id} has no {first_file}")
    return Hub(repo_id, path.parent)


def _download(repo_id: str, name: str, revision: str | None) -> Path | None:
    import huggingface_hub  # It is slow to import, and folders do without it.

    with _naming_the_cause(f"{name} of {repo_id}"):
        try:
            return Path(huggingface_hub.hf_hub_download(repo_id, name, revision=revision))
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            return None


@contextlib.contextmanager
def _naming_the_cause(wanted: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.LocalEntryNotFoundError as error:
        # The client says only that its cache lacks the file. The reason is the error's cause.
        raise _explain(error.__cause__ or error, wanted) from error
    except (errors.HTTPError, errors.OfflineModeIsEnabled) as error:
        raise _explain(error, wanted) from error


def _explain(cause: BaseException, wanted: str) -> OSError:
    from huggingface_hub import errors

    if isinstance(cause, errors.OfflineModeIsEnabled):
        return HubUnreachableError(
            f"the hub's client is offline (HF_HUB_OFFLINE), and {wanted} is not in its cache"
        )
    if not isinstance(cause, errors.HfHubHTTPError):
        return HubUnreachableError(
            f"the hub could not be reached for {wanted}: {type(cause).__name__}: {cause}"
        )
    status = cause.response.status_code
    detail = f"(HTTP {status}): {cause}"
    if isinstance(cause, errors.RevisionNotFoundError):
        return FileNotFoundError(f"the hub has no such revision for {wanted} {detail}")
    if type(cause) is errors.RepositoryNotFoundError:  # A gated repository has a subclass.
        return FileNotFoundError(
            f"the hub has no such repository, or keeps it private, for {wanted} {detail}"
        )
    if status >= 500 or status in (408, 429):
        return HubUnreachableError(f"the hub is unavailable for {wanted}. Try again later {detail}")
    if status == 404:
        return FileNotFoundError(f"the hub does not have {wanted} {detail}")
    return HubRefusedError(
        f"the hub refused {wanted}. Check your token, and the model's terms of access {detail}"
    )
