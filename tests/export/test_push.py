"""`export --push`, with huggingface_hub's own client and a mock of the hub."""

import json
import shlex
import shutil
from pathlib import Path

import peft
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from finetune import api
from finetune.checkpoint import format
from finetune.errors import MissingFile, Unavailable, UserError
from finetune.io.files import cache_root, file_digest
from finetune.weights import lineage
from finetune.weights.opening import open_base
from tests.support import tiny
from tests.support.hub import REPO, serving
from tests.support.hub_uploads import TOKEN, Repo
from tests.support.launch import newest, run
from tests.support.provenance import provenance_in
from tests.support.reference import assert_logits, our_logits, their_logits
from tests.support.serving import exported, extended
from utils import export

NAME = "me/tuned"
PRIVATE = "confidential"  # in the name of every local file, and in the data
MARKUP = "a | b\n---\n<img src=x> [c](d) **e**"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's retries
    with serving(monkeypatch, tmp_path) as hub:
        hub.accept_uploads()
        yield hub


def push(kind, *more, name=NAME):
    export.main([*map(str, more), "--format", kind, "--push", name])


def add_keys(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.fixture(scope="module")
def local_run(zoo, tmp_path_factory):
    """With something of this machine in every place where it can hide."""
    root = tmp_path_factory.mktemp(PRIVATE)
    original = shutil.copytree(zoo.hf(), root / f"{PRIVATE}-original")
    base = extended(original, root / f"{PRIVATE}-base", ["Größenplan"])
    add_keys(base / "config.json", _name_or_path=str(base))
    add_keys(base / "tokenizer_config.json", name_or_path=str(base), merges_file=f"{base}/m.txt")
    template = root / f"{PRIVATE}.jinja"
    template.write_text(tiny.TEMPLATE)
    rows = [tiny.chat(f"{PRIVATE} {number}", "stone") for number in range(8)]
    config = zoo.config(
        root / "run",
        base,
        max_steps=1,
        chat_template=str(template),
        data__instruct_data=tiny.write_jsonl(root / f"{PRIVATE}.jsonl", rows),
        sample_prompts=[f"{PRIVATE} 1"],
        sample_max_tokens=1,
        labels={"note": MARKUP, "from": f"see {root}/a", "key": [TOKEN]},
    )
    return run(config)


def test_a_pushed_adapter_loads_in_peft_and_its_card_parses(hub, zoo, tmp_path):
    base = shutil.copytree(zoo.hf(), tmp_path / "base")
    (base / "README.md").write_text(
        "---\nlicense: other\nlicense_name: river\nlicense_link: LICENSE\n---\nA model."
    )
    commit = hub.commit(base)
    run_dir = run(zoo.config(tmp_path / "run", REPO, optim__lr=2e-2))
    assert api.export(run_dir, format="peft", push=NAME) is None
    repo = hub.uploads.repos[NAME]
    assert (repo.private, repo.commits) == (True, 1)
    assert not list((cache_root() / "uploads").iterdir())

    config = peft.PeftConfig.from_pretrained(NAME)
    assert (config.base_model_name_or_path, config.revision) == (REPO, commit)
    model = peft.PeftModel.from_pretrained(tiny.load_hf(base), NAME)
    assert_logits(their_logits(model), our_logits(None, run_dir))

    card = ModelCard.load(NAME)
    assert (card.data.base_model, card.data.library_name) == (REPO, "peft")
    assert (card.data.license, card.data.license_name) == ("other", "river")
    assert card.data.to_dict()["license_link"].endswith(f"/{REPO}/blob/{commit}/LICENSE")
    scores = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert scores["eval_loss"] == format.read_manifest(newest(run_dir))["eval_loss"]
    first = json.loads((run_dir / "metrics.eval.jsonl").read_text().splitlines()[0])
    assert f"| {first['eval_loss']:.4f} | {scores['eval_loss']:.4f} |" in card.text
    assert "| lora.rank | 4 |" in card.text and file_digest(Path(zoo.train)) in card.text

    with pytest.raises(UserError, match="is the base model"):
        push("peft", "--checkpoint", run_dir, "--public", name=REPO.upper())


@pytest.mark.parametrize("kind", ["peft", "hf", "mistral", "gguf", "ollama"])
def test_nothing_of_this_machine_is_uploaded(hub, local_run, tmp_path, capsys, kind):
    out = tmp_path / f"{PRIVATE}-out"
    push(kind, "--checkpoint", local_run, "--out", out)
    files = hub.uploads.repos[NAME].files
    sent = b"".join(
        [*hub.uploads.bodies, *files.values(), *map(str.encode, [*files, *hub.requests])]
    )
    for text in (PRIVATE, TOKEN, str(tmp_path.parent), str(Path.cwd())):
        assert text.encode() not in sent
    printed = "".join(capsys.readouterr())
    assert "2 label(s)" in printed and "can't name it" in printed and TOKEN not in printed

    if kind == "gguf":
        assert files["tuned-f16.gguf"] == out.read_bytes()
    else:
        assert files == {path.name: path.read_bytes() for path in out.iterdir()}
    record = json.loads(files["shardtune.json"])["provenance"]
    assert (record["step"], record["labels"]) == (1, {"note": MARKUP})
    data = local_run.parent / f"{PRIVATE}.jsonl"
    assert record["data"][0]["files"] == [{"sha256": file_digest(data)}]
    card = ModelCard(files["README.md"].decode())
    cells = MarkdownIt().enable("table").parse(card.text)
    texts = [[part.content for part in cell.children] for cell in cells if cell.children]
    assert [" ".join(MARKUP.split())] in texts and card.data.base_model is None


def test_what_was_pushed_serves_as_a_checkpoint_and_as_a_base(
    hub, zoo, local_run, tmp_path, monkeypatch
):
    adapter = tmp_path / "adapter"
    push("peft", "--checkpoint", local_run, "--out", adapter)
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path / "another machine's"))
    with pytest.raises(UserError, match="Give --model"):
        exported(tmp_path / "hf", "hf", "--checkpoint", adapter)
    with pytest.raises(UserError, match="trained on another model, and .* has other weights"):
        exported(tmp_path / "hf", "hf", "--checkpoint", adapter, "--model", zoo.hf("qwen3"))
    base = local_run.parent / f"{PRIVATE}-base"
    push("hf", "--checkpoint", adapter, "--model", base, "--out", tmp_path / "hf", name="me/merged")
    assert provenance_in(tmp_path / "hf") == provenance_in(adapter)
    with pytest.raises(MissingFile, match="another machine"):
        lineage.name_of(lineage.before_extension(open_base(str(tmp_path / "hf"))))


def test_a_path_that_cannot_be_taken_out_stops_the_upload(hub, zoo, tmp_path):
    base = shutil.copytree(zoo.hf(), tmp_path / "base")
    (base / "chat_template.jinja").write_text(f"{{# from {base} #}}{tiny.TEMPLATE}")
    with pytest.raises(UserError, match="would hold the local path"):
        push("gguf", "--model", base)
    assert not hub.uploads.repos[NAME].files and not any(b"GGUF" in b for b in hub.uploads.bodies)


@pytest.mark.parametrize(
    "repo, flags, message",
    [
        (Repo(private=False), [], "is public. Add --public"),
        (Repo(private=True), ["--public"], "is private, and its whole history"),
        (Repo(private=True, writable=False), [], "does not let you write"),
        (Repo(private=True, files={"adapter_config.json": b"{}"}), [], "in the peft format"),
    ],
)
def test_the_repository_is_checked_before_the_model_is_opened(hub, repo, flags, message):
    hub.uploads.repos[NAME] = repo
    with pytest.raises(UserError, match=message):
        push("hf", "--model", "/no/such/model", *flags)


@pytest.mark.parametrize(
    "token, role, message",
    [
        ("", "write", "needs a Hugging Face token"),
        ("hf_old", "write", "rejects your token"),
        (TOKEN, "read", "may only read"),
    ],
)
def test_so_is_the_token(hub, monkeypatch, token, role, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.uploads.role = role
    with pytest.raises(Unavailable, match=message):
        push("hf", "--model", "/no/such/model")


def test_a_gguf_file_does_not_take_over_a_merged_models_card(hub):
    hub.uploads.repos[NAME] = Repo(private=True, files={"config.json": b"{}"})
    with pytest.raises(UserError, match="in the hf format"):
        push("gguf", "--model", "/no/such/model")


def test_other_mistakes_write_and_make_nothing(hub, zoo, tmp_path):
    source = ["--model", zoo.hf(), "--out", tmp_path / "out"]
    for name in ("tuned", "a/b/c", "me/a b", ""):
        with pytest.raises(UserError, match="should be OWNER/NAME"):
            push("hf", *source, name=name)
    with pytest.raises(Unavailable, match="does not let you write to others/tuned"):
        push("hf", *source, name="others/tuned")
    with pytest.raises(UserError, match="needs --checkpoint"):
        push("peft", *source)
    with pytest.raises(UserError, match="--public needs --push"):
        exported(tmp_path / "out", "hf", "--model", zoo.hf(), "--public")
    assert not hub.uploads.repos and not (tmp_path / "out").exists()


def test_a_public_push_replaces_the_earlier_model_and_nothing_else(hub, zoo, capsys):
    push("hf", "--model", zoo.hf(), "--public")
    repo = hub.uploads.repos[NAME]
    assert not repo.private
    first = set(repo.files)
    repo.files |= {"model.safetensors.index.json": b"{}", "LICENSE": b"Mine"}
    hub.fail(404, only="auth-check")  # as a hub without that check would
    push("hf", "--model", zoo.hf("qwen3"), "--public")
    assert set(repo.files) == first | {"LICENSE"} and b"qwen3" in repo.files["config.json"]
    assert "model.safetensors.index.json left" in capsys.readouterr().err


@pytest.mark.parametrize("only", ["/large/", "/commit/"])
def test_a_failed_upload_keeps_the_export(hub, local_run, monkeypatch, tmp_path, only):
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path / "cache"))
    hub.fail(503, only=only)
    with pytest.raises(Unavailable, match=r"HTTP 503.*hf upload me/tuned .* --private") as raised:
        push("peft", "--checkpoint", local_run)
    assert not hub.uploads.repos[NAME].files
    kept = Path(shlex.split(str(raised.value).partition("hf upload")[2])[1])
    hub.failure = None
    push("peft", "--checkpoint", local_run)
    assert hub.uploads.repos[NAME].files == {
        path.name: path.read_bytes() for path in kept.iterdir()
    }
