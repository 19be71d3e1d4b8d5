"""A checkpoint's files on the Hugging Face hub, and why one could not be had."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Hub:
    """Downloads each file when it is first asked for, with the hub's own progress bar.

    A commit never changes, so the hub is asked only what its cache does not know.
    """

    repo_id: str
    snapshot: Path  # the cache's folder for one commit, which it is named after
    first_file: str  # one that the commit is known to have

    def __str__(self) -> str:
        return f"the hub repository {self.repo_id}"

    def find(self, name: str) -> Path | None:
        """None only if the hub says, or has said, that there is no such file."""
        if (known := self._cached(name)) is not None:
            return Path(known) if isinstance(known, str) else None
        self.check_is_reachable(name)
        return _download(self.repo_id, name, self.snapshot.name)

    def find_optional(self, name: str) -> Path | None:
        """Without the hub, a file that is not cached counts as absent, as in transformers."""
        if self._cached(name) is None and self._outage is not None:
            return None
        return self.find(name)

    def names(self) -> list[str]:
        """Without the hub, those that are cached."""
        import huggingface_hub

        if self._outage is not None:
            return sorted(path.name for path in self.snapshot.iterdir())
        with _naming_the_cause(f"the list of files of {self.repo_id}"):
            return huggingface_hub.list_repo_files(self.repo_id, revision=self.snapshot.name)

    def check_is_reachable(self, wanted: str) -> None:
        """What the cache lacks may be called missing only if the hub could have been asked."""
        if self._outage is not None:
            raise _explain(self._outage, f"{wanted} of {self.repo_id}") from self._outage

    def _cached(self, name: str) -> object:
        """The file's path, a marker if the hub has said that there is none, or else None."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.repo_id, name, revision=self.snapshot.name)

    @functools.cached_property
    def _outage(self) -> Exception | None:
        """Why the hub does not answer. A download would retry for 23 s before it said so.

        It is asked once. Otherwise a passing fault could hide one file, and let the others come.
        """
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            get_hf_file_metadata(
                hf_hub_url(self.repo_id, self.first_file, revision=self.snapshot.name)
            )
        except (errors.HTTPError, errors.OfflineModeIsEnabled) as error:
            return error
        return None


def open_hub(repo_id: str, revision: str | None, *first_files: str) -> Hub:
    """Every file comes from the commit of the first found, even if the branch moves meanwhile."""
    for name in first_files:
        try:
            path = _download(repo_id, name, revision)
        except (FileNotFoundError, PermissionError, ConnectionError) as error:
            raise type(error)(f"{repo_id} is not a folder, and {error}") from error.__cause__
        if path is not None:
            return Hub(repo_id, path.parent, name)
    raise FileNotFoundError(f"the hub repository {repo_id} has no {first_files[0]}")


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
        return ConnectionError(
            f"the hub's client is offline (HF_HUB_OFFLINE), and {wanted} is not in its cache"
        )
    if not isinstance(cause, errors.HfHubHTTPError):
        return ConnectionError(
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
        return ConnectionError(f"the hub is unavailable for {wanted}. Try again later {detail}")
    if status == 404:
        return FileNotFoundError(f"the hub does not have {wanted} {detail}")
    return PermissionError(
        f"the hub refused {wanted}. Check your token, and the model's terms of access {detail}"
    )
