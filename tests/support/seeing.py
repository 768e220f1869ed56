"""Prompts with images, trained runs on them, and stock transformers' answers to them."""

import torch
from peft import PeftModel
from PIL import Image

from finetune.io.image_sources import ImageSource
from finetune.tokenizer.conversation import Conversation, Message
from tests.support import vision
from tests.support.against_peft import load_stock
from tests.support.launch import run

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def prompts_of(codec, records, folder):
    """Returns our tokens for the questions of `vision.record`s."""
    prompts = []
    for each in records:
        images = [ImageSource(name, str(folder / name)) for name in each["images"]]
        text = "<image>" * len(images) + each["messages"][0]["content"][-1]["text"]
        prompts.append(codec.prompt(Conversation([Message("user", text, images=images)])))
    return prompts


class Stock:
    """transformers' model and processor, with PEFT for any adapter."""

    def __init__(self, model, adapter=None, processor=None, **processor_kwargs):
        self.model = load_stock(model)
        if adapter:
            self.model = PeftModel.from_pretrained(self.model, adapter).eval()
        self.processor = vision.stock_processor(processor or model, **processor_kwargs)

    def inputs(self, record, folder):
        images = [Image.open(folder / name) for name in record["images"]]
        return vision.stock_inputs(self.processor, record["messages"][:-1], images)

    @torch.no_grad()
    def logits(self, record, folder, tokens):
        """Returns the logits that predict each of an answer's tokens, without a cache."""
        inputs = self.inputs(record, folder)
        length = inputs["input_ids"].shape[1]
        more = torch.tensor([tokens[:-1]], dtype=torch.long)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], more], 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        for name in inputs.keys() & _TOKEN_TYPES:
            inputs[name] = torch.cat([inputs[name], 0 * more], 1)
        return self.model(**inputs, use_cache=False).logits[0, length - 1 :]

    def assert_greedy(self, record, folder, completion):
        logits = self.logits(record, folder, completion.tokens)
        assert completion.tokens == logits.argmax(-1).tolist()
        log_probs = logits.log_softmax(-1).amax(-1)
        torch.testing.assert_close(torch.tensor(completion.log_probs), log_probs, atol=1e-4, rtol=0)

    def answer(self, record, folder, limit):
        """Returns the text of transformers' own greedy generation."""
        tokenizer = self.processor.tokenizer
        inputs = self.inputs(record, folder)
        tokens = self.model.generate(
            **inputs,
            max_new_tokens=limit,
            do_sample=False,
            eos_token_id=tokenizer.eos_token_id,
            suppress_tokens=list(range(len(tokenizer), vision.VOCAB)),
        )[0, inputs["input_ids"].shape[1] :].tolist()
        return tokenizer.decode([token for token in tokens if token != tokenizer.eos_token_id])

    @torch.no_grad()
    def loss(self, records, folder):
        return vision.stock_loss(self.model, self.processor, records, folder).item()


def train(model, records, run_dir, adapts_tower=False, **keys):
    """Trains two large steps on the records, and returns the run's folder."""
    config = dict(
        model_id_or_path=str(model),
        run_dir=str(run_dir),
        data=dict(instruct_data=str(records), eval_fraction=0),
        records_per_step=4,
        max_steps=2,
        seq_len=512,
        dtype="float32",
        device="cpu",
        lora=dict(rank=2, scaling=1.5, vision=adapts_tower),
        optim=dict(lr=2e-2, schedule="constant", pct_start=0),
    )
    return run(config | keys)


def trained(zoo, kind, adapts_tower=False):
    """Returns a run on `vision.write_records`, whose files are beside it. Tests only read it."""
    folder = zoo.root / f"seeing-{kind}-{adapts_tower}"
    if not folder.exists():
        folder.mkdir()
        data, _ = vision.write_records(folder)
        train(vision.saved(zoo, kind), data, folder / "run", adapts_tower)
    return folder / "run"
