"""The repository on the Hugging Face hub that an export goes to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune.errors import Unavailable, UserError, brief, log
from finetune.io.hub import TOKENIZER_FILES, matching
from finetune.io.hub_errors import upload_error
from finetune.io.stores import without_credentials

# The file by which a loader knows each format. With two of them, it could load the older model.
_MARKER_FILES = {"peft": "adapter_config.json", "hf": "config.json", "mistral": "params.json"}
# What a loader could read in place of the new files, if an earlier upload left it.
_SUPERSEDED = {
    "peft": ("adapter_model.*", *TOKENIZER_FILES),
    "hf": ("model*.safetensors*", "pytorch_model*.bin*", *TOKENIZER_FILES),
    "mistral": ("consolidated*", *TOKENIZER_FILES),
}


class Repository:
    def __init__(self, name: str, public: bool, format: str) -> None:
        from huggingface_hub import HfApi, get_token

        _require_valid(name)
        self.name = name
        self.public = public
        self.format = format
        with self._hub_errors():
            token = get_token()
        if not token:
            raise Unavailable(
                "--push needs a Hugging Face token that may write. "
                "Run `hf auth login`, or set HF_TOKEN."
            )
        self.token = token
        self._api = HfApi(token=token)

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.filename:  # of our own disk
                raise
            raise upload_error(self.name, error) from None

    def check(self) -> None:
        """Checks the token and the repository, as far as that is possible without creating it."""
        with self._hub_errors():
            account = {}
            with _unless_unsupported():
                account = self._api.whoami()
            if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise Unavailable(
                    "--push: your Hugging Face token may only read. Make one that may write at "
                    "https://huggingface.co/settings/tokens, then run `hf auth login` or set "
                    "HF_TOKEN."
                )
            if self._checked_files() is not None:
                with _unless_unsupported():
                    self._api.auth_check(self.name, write=True)

    def _checked_files(self) -> list[str] | None:
        """Returns its files, or None if it doesn't exist. Raises unless the export may go there."""
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            info = self._api.model_info(self.name)
        except RepositoryNotFoundError:
            return None
        if not info.private and not self.public:
            raise UserError(
                f"--push: {self.name} exists and is public. "
                "Add --public to publish there, or choose another name."
            )
        if info.private and self.public:
            raise UserError(
                f"--public: {self.name} exists and is private, and its whole history would show. "
                "Make it public in its settings on the hub, or leave --public out."
            )
        files = [file.rfilename for file in info.siblings or []]
        if _MARKER_FILES.get(self.format) not in files:
            for other, marker in _MARKER_FILES.items():
                if marker in files:
                    raise UserError(
                        f"--push: {self.name} holds a model in the {other} format ({marker}). "
                        "The two would share one card, and confuse loaders. Choose another name."
                    )
        return files

    def create(self) -> None:
        """Creates the repository if it is missing. Only this shows that the token may do so."""
        with self._hub_errors():
            self._api.create_repo(self.name, private=not self.public, exist_ok=True)

    def upload(self, folder: Path, message: str) -> str:
        """Uploads the folder in one commit, so all of it or none, and returns the address."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        names = sorted(path.name for path in folder.iterdir())
        with self._hub_errors():
            earlier = self._checked_files() or []  # again, as a merge can take long
            superseded = matching(earlier, _SUPERSEDED.get(self.format, ()))
            removed = [name for name in superseded if name not in names]
            additions = [CommitOperationAdd(name, folder / name) for name in names]
            deletions = [CommitOperationDelete(name) for name in removed]
            self._api.create_commit(self.name, [*deletions, *additions], commit_message=message)
        if removed:
            log.warning(
                f"The earlier model's {brief(', '.join(removed))} left {self.name} with this "
                "commit. Its history keeps them."
            )
        return without_credentials(f"{self._api.endpoint}/{self.name}")


def _require_valid(name: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
        is_valid = "/" in name
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError(
            "--push should be OWNER/NAME, of letters, digits, '-', '_' and '.', "
            f"not '{brief(without_credentials(str(name)))}'."
        )


@contextmanager
def _unless_unsupported() -> Iterator[None]:
    """Skips a check that a self-hosted hub lacks. The upload then finds the same problems."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code not in (404, 405, 501):
            raise
