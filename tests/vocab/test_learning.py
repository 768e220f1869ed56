"""Learned tokens, against a plain BPE, transformers, mistral-common and llama.cpp."""

import json
import random
import re
import shutil
import tracemalloc
from collections import Counter

import pytest
import torch
import transformers
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from tokenizers import Tokenizer, models

from finetune.data.sources.source import sources_in
from finetune.errors import BadData, UserError
from finetune.io.hub import locate
from finetune.tokenizer.codec import any_of
from finetune.tokenizer.files import from_sentencepiece
from finetune.tokenizer.opening import open_codec
from finetune.vocab import learning
from finetune.vocab.extension import extend_to_v3
from finetune.vocab.learning import learn_merges, read_corpus
from finetune.weights.opening import open_base
from tests.support import tiny
from tests.support.llama import llama_cpp, needs_llama_cpp
from tests.support.reference import assert_logits, our_logits, their_logits
from tests.vocab.texts import ENGLISH, ODD, extend, learned, prose

TEXTS = [prose(200, seed=5), prose(100, seed=5, script="amharic"), ENGLISH, *ODD]


def pair_counts(words):
    """A pair that overlaps itself counts as often as it could be joined."""
    counts = Counter()
    for pieces, count in words:
        for pair in set(zip(pieces, pieces[1:], strict=False)):
            counts[pair] += count * (len(pieces) - len(joined(pieces, *pair)))
    return counts


def joined(pieces, left, right):
    result = []
    for piece in pieces:
        if result and result[-1] == left and piece == right:
            result[-1] += piece
        else:
            result.append(piece)
    return result


@pytest.mark.parametrize("seed", range(4))
def test_each_merge_is_the_most_used_pair_by_a_plain_count(seed):
    rng = random.Random(seed)
    words = [(rng.choices("aabc", k=rng.randint(2, 9)), rng.randint(1, 5)) for _ in range(80)]
    merges = list(learn_merges(words, lambda text: True))
    for merge in merges:
        counts = pair_counts(words)
        assert merge.uses == counts[merge.left, merge.right] == max(counts.values())
        words = [(joined(pieces, merge.left, merge.right), count) for pieces, count in words]
    assert len(merges) > 50 and max(pair_counts(words).values(), default=0) < 2


def with_tokenizer(zoo, folder, kind):
    if kind in ("llama", "qwen2"):  # transformers rebuilds the second from its merges
        return zoo.hf(kind)
    shutil.copytree(zoo.hf("mistral", vocab_size=32000), folder)
    for path in [*folder.glob("tokenizer*"), folder / "chat_template.jinja"]:
        path.unlink()
    from_sentencepiece(tiny.mistral_file(tiny.V1)).save_pretrained(folder)
    shutil.copy(tiny.mistral_file(tiny.V1), folder / "tokenizer.model")
    return folder


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["llama", "qwen2", "sentencepiece"])
def test_every_reader_gives_the_same_fewer_tokens(zoo, tmp_path, kind, capsys):
    base = with_tokenizer(zoo, tmp_path / "base", kind)
    new = learned(base, tmp_path / "new")
    before, after = map(transformers.AutoTokenizer.from_pretrained, (base, new))
    assert before.get_vocab().items() <= after.get_vocab().items()
    assert len(after) == len(before) + 60 and not (new / "tokenizer.model").exists()
    assert after.encode(ENGLISH) == before.encode(ENGLISH)
    for text in TEXTS[:2]:
        assert len(after.encode(text)) < 0.67 * len(before.encode(text))
    assert "fewer." in capsys.readouterr().out

    codec = open_codec(locate(str(new)))
    with llama_cpp(tmp_path / "new.gguf", "--model", new) as ask:
        for text in TEXTS:
            ids = after.encode(text, add_special_tokens=False)
            assert after.decode(ids) == before.decode(before.encode(text, add_special_tokens=False))
            assert codec.text(text) == after.encode(text)
            if text.strip():
                assert after.decode(ids) == text
                assert ask("tokenize", content=text)["tokens"] == ids, text


@pytest.mark.parametrize(
    "size", [32000, 32768, pytest.param(131072, marks=pytest.mark.slow, id="tekken")]
)
def test_mistrals_own_files(zoo, tmp_path, size):
    base = shutil.copytree(zoo.mistral(vocab_size=size)[0], tmp_path / "base")
    (old,) = base.glob("tokenizer*")
    if size == 131072:
        old.unlink()
        old = shutil.copy(tiny.mistral_file("tekken_240718.json"), base / "tekken.json")
    new = learned(base, tmp_path / "new")
    (path,) = [*new.glob("tokenizer*"), *new.glob("tekken*")]
    before, after = (
        MistralTokenizer.from_file(p).instruct_tokenizer.tokenizer for p in (old, path)
    )
    assert after.n_words == size + 60
    assert after.encode(ENGLISH, True, False) == before.encode(ENGLISH, True, False)
    codecs = [open_codec(locate(str(new)), tokenizer=name) for name in ("mistral", "hf")]
    for text in TEXTS[:2] + ODD[2:]:
        ids = after.encode(text, True, False)
        assert after.decode(ids) == text
        assert [codec.text(text) for codec in codecs] == [ids, ids]
    used = {token for text in TEXTS for token in after.encode(text, False, False)}
    assert len(used & set(range(size, size + 60))) > 40
    assert_logits(our_logits(new)[:, :size], our_logits(base))


@pytest.mark.parametrize("family", ["llama", "gemma2"])  # with a head of its own, and tied
def test_rows_start_from_their_pieces(zoo, tmp_path, family):
    base = zoo.hf(family)
    new = learned(base, tmp_path / "new")
    old, model = tiny.load_hf(base), tiny.load_hf(new)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(new)
    first, stop = json.loads((new / "shardtune.json").read_text())["new_tokens"]
    assert (first, stop) == (len(tiny.tokenizer()), len(tokenizer))
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(own, table)().weight for own in (old, model))
        assert torch.equal(after[:first], before[:first])
        for token in range(first, stop):
            letters = list(tokenizer.convert_ids_to_tokens(token))  # it has no merge of Greek
            pieces = tiny.tokenizer().convert_tokens_to_ids(letters)
            torch.testing.assert_close(after[token], before[pieces].mean(0))
    assert_logits(their_logits(model)[:, :first], their_logits(old)[:, :first])
    other = tiny.load_hf(learned(base, tmp_path / "mean", 60, "--init", "mean"))
    assert not torch.allclose(other.get_input_embeddings().weight[first:], after[first:], atol=0.01)


@pytest.mark.parametrize(
    "text, flags", [(prose(3000), ["--all_scripts"]), ("frobnitz zorblaxes quux. " * 50, [])]
)
def test_latin_words_are_learned_where_they_are_meant(zoo, tmp_path, text, flags, capsys):
    count = 100 if flags else 12
    new = learned(zoo.hf(), tmp_path / "new", count, *flags, text=text)
    after = transformers.AutoTokenizer.from_pretrained(new)
    assert len(after.encode(" frobnitz")) < len(tiny.tokenizer().encode(" frobnitz"))
    assert "some English words may get others" in capsys.readouterr().out


def test_memory_does_not_grow_with_repeated_text(tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.vocab.learning.READ_AT_ONCE", 2**14)
    monkeypatch.setattr("finetune.vocab.learning.MOST_HELD_OUT", 4)
    peaks = []
    for copies in (10, 60):
        path = tmp_path / f"{copies}.txt"
        path.write_text(prose(2000).replace("\n", " ") * copies)  # on one line
        tracemalloc.start()
        read = learning.read_corpus(sources_in("--from_data", str(path)), any_of([]))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        held_out = sum(len(passage.split()) for passage in read.held_out)
        assert read.words.total() + held_out == pytest.approx(2000 * copies, rel=0.002)
    assert peaks[1] < 1.5 * peaks[0]


def test_bad_input_gets_a_message_and_writes_nothing(zoo, tmp_path):
    out = tmp_path / "new"
    with pytest.raises(UserError, match=r"5,000, but .* only enough for \d+ .* --new_tokens \d+"):
        learned(zoo.hf(), out, 5000)
    with pytest.raises(UserError, match="holds no text"):
        learned(zoo.hf(), out, text="\n \n")
    with pytest.raises(UserError, match="needs --new_tokens"):
        extend(zoo.hf(), out, "--from_data", zoo.train)
    with pytest.raises(UserError, match="need --from_data"):
        extend(zoo.hf(), out, "--new_tokens", 5)
    with pytest.raises(UserError, match="takes no weights"):
        extend(zoo.hf(), out, "--from_data", f"{zoo.train}:2,{zoo.eval}", "--new_tokens", 5)
    base = shutil.copytree(zoo.hf(), tmp_path / "base")
    unigram = Tokenizer(models.Unigram([("<unk>", 0.0), ("a", -1.0)], unk_id=0))
    transformers.PreTrainedTokenizerFast(tokenizer_object=unigram).save_pretrained(base)
    with pytest.raises(UserError, match="has a Unigram tokenizer"):
        learned(base, out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "new.txt"]


def listed(zoo, tmp_path, text, *flags):
    (tmp_path / "tokens.txt").write_bytes(text.encode())
    return extend(zoo.hf(), tmp_path / "new", "--add_tokens", tmp_path / "tokens.txt", *flags)


def test_a_token_file_is_taken_as_meant(zoo, tmp_path, capsys):
    new = listed(zoo, tmp_path, "\ufeff zorblax \r\n Größe\r\nndo\r\n##ing\r\n", "--init", "pieces")
    tokenizer = transformers.AutoTokenizer.from_pretrained(new)
    ids = tokenizer.encode("a zorblax Größe")
    assert len(ids) == 3 and tokenizer.decode(ids) == "a zorblax Größe"
    assert ids[1] not in tokenizer.encode("azorblax")
    said = capsys.readouterr().err
    assert "'ndo' cuts 'window'" in said and "never produce '##ing'" in said
    assert "zorblax" not in said
    rows = tiny.load_hf(new).get_input_embeddings().weight
    torch.testing.assert_close(rows[ids[1]], rows[tiny.tokenizer().encode(" zorblax")].mean(0))


@pytest.mark.parametrize(
    "token, message",
    [
        ("ĠÎºÎ±Î¹", "never produce 1 token.*for ' και'"),
        ("Î¿Ïħ", "for 'ου'"),
        ("▁και", "for ' και'"),
        (" window", "already has window"),
    ],
)
def test_tokens_that_could_not_be_used_are_refused(zoo, tmp_path, token, message):
    with pytest.raises(UserError, match=message):
        listed(zoo, tmp_path, f"čaj\n{token}\n")
    assert not (tmp_path / "new").exists()


def test_a_bad_record_stops_the_learning(zoo, tmp_path):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text(json.dumps({"text": "Größenplan " * 50}) + "\n{broken\n")
    with pytest.raises(BadData, match="corpus.jsonl.*2"):
        read_corpus(sources_in("--from_data", str(corpus)), re.compile("<s>"))


def test_untrained_tokens_are_not_left_behind_by_a_second_extension(zoo, tmp_path):
    extend_to_v3(open_base(str(zoo.mistral(vocab_size=32000)[0])), tmp_path / "v3")
    with pytest.raises(UserError, match="Tokens 3 to 770 .* are new and untrained"):
        learned(tmp_path / "v3", tmp_path / "new")
    assert not (tmp_path / "new").exists()
