"""Finds a model's files: in a folder, in the Hugging Face cache, or else on the hub.

Files are asked for by name, because a mirror may serve them without being able to list a revision.
"""

import contextlib
import fnmatch
import functools
import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pagejax.models.loading.safetensors_files import ENTRY_FILES, GPTQ_FILE, has_weights, weight_files
from pagejax.models.loading.settings import GENERATION_FILE

_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_OTHER_VOCABULARIES = ("tokenizer.model", "tekken.json", "tiktoken.model", "vocab.json", "merges.txt")
_TOKENIZER_NAMES = (
    "tokenizer.json",
    *_OTHER_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
TOKENIZER_FILES = (*_TOKENIZER_NAMES, _NAMED_TEMPLATES)
_OPTIONAL_FILES = (GENERATION_FILE, *_TOKENIZER_NAMES)

_logger = logging.getLogger(__name__)


def cache_folder(download_dir: str | None) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(download_dir or HF_HUB_CACHE).expanduser()


def find_folder(
    model: str, or_with: Sequence[str] = (), revision: str | None = None, download_dir: str | None = None
) -> tuple[Path, bool]:
    """The folder with everything but perhaps the weights, and whether `model` is a hub id.

    A hub repository must have a config.json, or else one of the files `or_with`.
    """
    path = Path(model).expanduser()
    if model and path.is_dir():
        if revision:
            raise ValueError(f"revision is for a model on the hub, and {model} is a folder. Leave it out.")
        for name in _OPTIONAL_FILES:
            if (path / name).is_symlink() and not (path / name).exists():  # a cache, copied without its blobs
                raise ValueError(
                    f"{path / name} is a link to a missing file. Copy the folder again with cp -rL."
                )
        return path.resolve(), False
    if path.is_file():
        raise ValueError(f"{model} is a file. Give the folder that holds config.json and the weights.")
    if not model or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise ValueError(
            f"There is no folder {model!r}. Give a model folder, or a hub id such as owner/name."
        )

    import huggingface_hub

    marks, cache = ("config.json", *or_with), cache_folder(download_dir)
    with contextlib.suppress(OSError, ValueError):
        for mark in marks:
            if isinstance(
                cached := huggingface_hub.try_to_load_from_cache(model, mark, cache, revision), str
            ):
                snapshot = _Snapshot(model, Path(cached).parent)
                if not snapshot.lacking_side_files():
                    return snapshot.folder, True
    failures = []
    for mark in marks:
        try:  # This fixes the revision. Without a connection, it is the cached one.
            snapshot = _Snapshot(model, _download(model, mark, revision, cache, "is no local folder").parent)
        except ValueError as failure:
            failures.append(failure)
        else:
            snapshot.fetch_side_files()
            return snapshot.folder, True
    raise failures[0]


def download_weights(model: str, folder: Path) -> None:
    """Completes a snapshot from `find_folder` with the weights of the same revision."""
    if has_weights(folder):
        return
    snapshot = _Snapshot(model, folder)
    for name in (*ENTRY_FILES, GPTQ_FILE):  # the last may give the weights another name
        snapshot.fetch_if_published(snapshot.lacking(name))
        if (folder / name).exists():
            break
    missing = [path.relative_to(folder).as_posix() for path in weight_files(folder) if not path.exists()]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(snapshot.fetch, snapshot.lacking(*missing)))


def download_if_published(model: str, folder: Path, names: Iterable[str]) -> None:
    snapshot = _Snapshot(model, folder)
    snapshot.fetch_if_published(snapshot.lacking(*names))


class _Snapshot:
    """One revision of a model in the cache, and what is known of the files that it lacks."""

    def __init__(self, model: str, folder: Path) -> None:
        import huggingface_hub

        self.model, self.folder, self.revision = model, folder, folder.name
        self._absent = folder.parents[1] / ".no_exist" / self.revision  # the cache's own record of a 404
        self._published: set[str] | None = None
        with contextlib.suppress(Exception):  # only `snapshot_download` leaves a listing, in newer clients
            listing = huggingface_hub.get_cached_repo_tree(model, revision=self.revision)
            self._published = {file.path for file in listing}

    def lacking(self, *names: str) -> list[str]:
        """Those that are not cached, and that the revision has or may have."""
        return [
            name
            for name in names
            if not (self.folder / name).exists()
            and (not (self._absent / name).exists() if self._published is None else name in self._published)
        ]

    def lacking_side_files(self) -> list[str]:
        """Apart from those that a cached file makes needless."""
        needless = list(_OTHER_VOCABULARIES) if (self.folder / "tokenizer.json").exists() else []
        settings = self.folder / "tokenizer_config.json"
        if (self.folder / "chat_template.jinja").exists() or (
            settings.exists() and b'"chat_template"' in settings.read_bytes()
        ):
            needless.append("chat_template.json")
        names = (*fnmatch.filter(self._published or (), _NAMED_TEMPLATES), *_OPTIONAL_FILES)
        return self.lacking(*(name for name in names if name not in needless))

    def fetch_side_files(self) -> None:
        import huggingface_hub

        listing: list[str] = []
        with contextlib.suppress(Exception):  # nothing else gives the names of further templates
            listing = huggingface_hub.HfApi().list_repo_files(self.model, revision=self.revision)
        for name in self.lacking(*fnmatch.filter(listing, _NAMED_TEMPLATES)):
            self.fetch(name)
        self.fetch_if_published(self.lacking_side_files())
        # A cache that another program filled need not say what the revision lacks, and must work offline.
        if unknown := self.lacking_side_files():
            _logger.warning(
                "The hub did not say whether %s has these files, which are not cached: %s. Going on without "
                "them. If it has any, its chat template, tokenizer or stop tokens may be wrong: run once "
                "with a connection.",
                self.model,
                ", ".join(unknown),
            )

    def fetch_if_published(self, names: list[str]) -> None:
        """Fetches those that the revision has, and notes those that it has not. The rest stay `lacking`."""
        import huggingface_hub

        for name in names:
            try:
                if self._published is None:  # unlike a download, this does not retry for half a minute
                    self._commit_of(name, self._revision_to_ask_for)
            except huggingface_hub.errors.HfHubHTTPError as error:
                if _is_not_found(error):  # a mirror's is bare, so the client does not note it
                    with contextlib.suppress(OSError):  # the cache may be read-only
                        self._absent.mkdir(parents=True, exist_ok=True)
                        (self._absent / name).touch()
            except Exception:  # no connection, or the revision is gone
                return
            else:
                self.fetch(name)

    def fetch(self, name: str) -> None:
        revision = self.revision if self._published is not None else self._revision_to_ask_for
        _download(self.model, name, revision, self.folder.parents[2], "is only partly cached")
        if not (self.folder / name).exists():
            raise self._gone()

    @functools.cached_property
    def _revision_to_ask_for(self) -> str:
        """Where a commit is not served by its hash, every file would seem to be absent from it."""
        cached = min(path.name for path in self.folder.iterdir() if path.is_file())
        refs = self.folder.parents[1] / "refs"  # the branches and tags that were asked for
        names = [ref.relative_to(refs).as_posix() for ref in refs.rglob("*") if ref.is_file()]
        for revision in dict.fromkeys([self.revision, "main", *names]):
            try:
                if self._commit_of(cached, revision) == self.revision or revision == self.revision:
                    return revision
            except Exception as error:
                if not _is_not_found(error):
                    return self.revision  # the download reports it
        raise self._gone()

    def _commit_of(self, name: str, revision: str) -> str | None:
        import huggingface_hub

        url = huggingface_hub.hf_hub_url(self.model, name, revision=revision)
        return huggingface_hub.get_hf_file_metadata(url).commit_hash

    def _gone(self) -> ValueError:
        return ValueError(
            f"{self.model!r} is only partly cached, and the hub no longer serves that revision. "
            f"`hf download {self.model} config.json` moves to the current one."
        )


def _is_not_found(error: Exception) -> bool:
    import huggingface_hub

    return isinstance(error, huggingface_hub.errors.HfHubHTTPError) and error.response.status_code == 404


def _download(model: str, name: str, revision: str | None, cache: Path, problem: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(model, name, revision=revision, cache_dir=cache))
    except Exception as error:  # the client lets its HTTP library's errors through, and those share no base
        at = f" at the revision {revision!r}" if revision else ""
        reason = " ".join(str(error.__cause__ or error).split()[:60])
        raise ValueError(
            f"{model!r} {problem}, and fetching its {name}{at} from the Hugging Face hub failed. Check the "
            f"name and the connection; a gated or private model needs `hf auth login`. The hub said: {reason}"
        ) from error
