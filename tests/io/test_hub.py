"""Finding a model's files, in a folder and on a mock of the hub."""

import json
import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub import file_download, hf_hub_download, snapshot_download

from finetune.errors import DiskError, MissingFile, Unavailable, UserError
from finetune.io.hub import locate
from finetune.weights.opening import open_base
from tests.support import tiny
from tests.support.hub import REPO, XET_WITHOUT_ROOM, serving

INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(monkeypatch, tmp_path, zoo):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's retries
    with serving(monkeypatch, tmp_path) as hub:
        hub.commit(zoo.hf())
        yield hub


@pytest.fixture
def sharded(zoo, tmp_path):
    folder = tmp_path / "sharded"
    tiny.load_hf(zoo.hf()).save_pretrained(folder, max_shard_size="200KB")
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, zoo):
    first = hub.refs["main"]
    proposed = hub.commit(zoo.hf("qwen3"), ref="refs/pr/1")
    latest = hub.commit(zoo.hf("mistral"))
    for ending, commit in (("", latest), (f"@{first}", first), ("@refs/pr/1", proposed)):
        files = locate(REPO + ending)
        assert (files.name, files.commit) == (REPO, commit)
    with pytest.raises(UserError, match="has no revision v9"):
        locate(f"{REPO}@v9")
    assert not any("safetensors" in path for path in hub.requests)


def test_a_folder_has_no_revision_but_may_have_the_sign_in_its_name(zoo, tmp_path):
    with pytest.raises(UserError, match="is a folder.*Remove @main"):
        locate(f"{zoo.hf()}@main")
    assert locate(str(shutil.copytree(zoo.hf(), tmp_path / "model@2"))).commit is None


@pytest.mark.parametrize("only", ["", "/api/", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize(
    "status, headers, message",
    [
        (429, {"RateLimit": '"api";r=0;t=55'}, r"rate limit.*HTTP 429.*in 55 seconds"),
        (503, {}, r"unavailable \(HTTP 503\)"),
        (403, {}, "no permission.*fine-grained token"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "has disabled"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "rejects your"),
    ],
)
def test_a_status_is_named_wherever_it_strikes(hub, status, headers, message, only):
    hub.fail(status, headers, only)
    for _ in range(2):  # the second try finds whatever the first has left in the cache
        with pytest.raises(UserError, match=message):
            locate(REPO).weight_files()


def test_a_mirror_that_knows_no_commits_by_name_is_enough_also_to_resume(hub, capsys):
    commit = hub.refs["main"]
    hub.fail(404, only="/tree/")
    assert locate(REPO).weight_files()[0].exists()
    hub.fail(404, only="/api/")
    assert locate(f"{REPO}@{commit}").weights == ("model.safetensors",)
    assert not capsys.readouterr().err
    hub.go_offline()
    assert locate(REPO).commit == commit


def test_weights_that_are_not_cached_are_not_called_missing(hub):
    for name in ("config.json", "tokenizer.json"):
        hf_hub_download(REPO, name)
    hub.fail(429)
    with pytest.raises(UserError, match="HTTP 429"):
        locate(REPO).weight_files()
    hub.go_offline()
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        locate(REPO).weight_files()


@pytest.mark.parametrize("is_offline", [True, False])
def test_a_cache_that_transformers_filled_is_enough(hub, zoo, sharded, capsys, is_offline):
    commit = hub.commit(sharded)
    # As transformers does: the shards at once, which caches the listing, and the rest one by one.
    snapshot_download(REPO, allow_patterns=["*.safetensors"])
    for path in sharded.iterdir():
        hf_hub_download(REPO, path.name)
    hub.fail(503)
    if is_offline:
        hub.go_offline()
    base = open_base(REPO)
    assert not (base.files.folder / "README.md").exists()
    assert (base.files.commit, base.fingerprint) == (commit, open_base(str(zoo.hf())).fingerprint)
    assert ("from the cache" in capsys.readouterr().err) != is_offline


@pytest.mark.parametrize("lacking", ["chat_template.jinja", "tokenizer.model.v3"])
def test_a_cache_that_lacks_the_template_or_the_tokenizer_is_not(hub, zoo, lacking):
    if lacking == "tokenizer.model.v3":
        hub.commit(zoo.mistral()[0])
    snapshot_download(REPO, ignore_patterns=[lacking])
    hub.go_offline()
    with pytest.raises(UserError, match="not all in the Hugging Face cache"):
        locate(REPO)


@pytest.mark.parametrize("on_hub", [False, True])
def test_the_index_says_which_shards_are_the_model(hub, zoo, sharded, on_hub):
    index = json.loads((sharded / INDEX).read_text())
    shard = max(index["weight_map"].values())
    shutil.copy(zoo.hf("qwen3") / "model.safetensors", sharded / "model-1-of-9.safetensors")
    (sharded / shard).rename(sharded / "last.safetensors")
    (sharded / INDEX).write_text(json.dumps(index).replace(shard, "last.safetensors"))
    hub.commit(sharded)
    got = open_base(REPO if on_hub else str(sharded)).tensors
    for name, lazy in open_base(str(zoo.hf())).tensors.items():
        assert torch.equal(got[name].load(), lazy.load())
    assert not any("1-of-9" in path for path in hub.requests)

    (sharded / "last.safetensors").unlink()
    hub.commit(sharded)
    with pytest.raises(UserError, match="lacks 1 of its .* last.safetensors"):
        open_base(REPO if on_hub else str(sharded)).check_weights()


def test_an_index_names_only_files_beside_it(sharded):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    with pytest.raises(UserError, match="not the name of a file beside it"):
        locate(str(sharded))


def test_an_index_without_its_shards_does_not_hide_the_other_format(zoo, sharded, tmp_path):
    both = shutil.copytree(zoo.mistral()[0], tmp_path / "both")
    for name in ("config.json", INDEX):
        shutil.copy(sharded / name, both)
    assert locate(str(both), prefer_hf=True).weights == ("consolidated.safetensors",)


def test_a_missing_model_and_a_refusing_hub_are_different_kinds(hub, tmp_path):
    for model in ("owner/other", f"{REPO}@v9", str(tmp_path / "none"), str(tmp_path)):
        with pytest.raises(MissingFile):
            locate(model)
    for status, headers in ((503, {}), (403, {"X-Error-Code": "GatedRepo"})):
        hub.fail(status, headers)
        with pytest.raises(Unavailable):
            locate(REPO)
    hub.fail(429, only="model.safetensors")
    with pytest.raises(Unavailable):
        locate(REPO).weight_files()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_disk_that_fills_under_xet_is_named(hub, tmp_path, monkeypatch, name):
    download = file_download.http_get

    def failing(url, *arguments, **options):
        if url.endswith(name):
            raise RuntimeError(XET_WITHOUT_ROOM)
        download(url, *arguments, **options)

    monkeypatch.setattr(file_download, "http_get", failing)
    with pytest.raises(DiskError, match=f"{tmp_path}/hub-cache: No space left.*HF_HUB_CACHE"):
        locate(REPO).weight_files()


def test_weights_that_will_not_fit_are_refused_before_the_first_is_fetched(
    hub, sharded, monkeypatch
):
    hub.commit(sharded)
    files = locate(REPO)
    first, *others = sorted(sharded.glob("*.safetensors"))
    usage = mock.Mock(free=sum(path.stat().st_size for path in others))
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    with pytest.raises(DiskError, match=f"the download of {REPO} needs"):
        files.weight_files()
    assert not list(files.folder.glob("*.safetensors"))
    hf_hub_download(REPO, first.name)  # what is here already needs no room
    assert len(files.weight_files()) == 1 + len(others)
