"""Tiny vision-language models with real processors and templates, and records with images."""

import copy
import importlib
import json
import sys
from importlib import resources
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from tests.support import tiny
from tests.support.stock import DELTA, GEMMA4, HEADS, MINISTRAL, MROPE, A, S

TOWER = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
QWEN_TOWER = dict(
    depth=2,
    hidden_size=16,
    intermediate_size=24,
    num_heads=2,
    out_hidden_size=64,
    num_position_embeddings=16,
    patch_size=4,
)
QWEN = dict(
    tokens=dict(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    ),
    ids={
        f"{name}_token_id": f"{name}_token"
        for name in ("image", "video", "vision_start", "vision_end")
    },
    processor=("Qwen3VLProcessor", {}),
    images=(
        "Qwen2VLImageProcessorPil",
        dict(patch_size=4, size=dict(shortest_edge=256, longest_edge=1024)),
    ),
)
HALVES = dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)

FAMILIES = {
    "idefics3": dict(
        model="Idefics3ForConditionalGeneration",
        config=dict(
            text_config=dict(HEADS, model_type="llama"),
            vision_config=dict(TOWER, image_size=16, patch_size=4),
            scale_factor=2,
            pad_token_id=0,
        ),
        template="idefics3",
        end="<end_of_utterance>",
        tokens=dict(image_token="<image>"),
        more=["<fake_token_around_image>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        ids=dict(image_token_id="image_token"),
        processor=("Idefics3Processor", dict(image_seq_len=4)),
        images=(
            "Idefics3ImageProcessorPil",
            dict(size=dict(longest_edge=32), max_image_size=dict(longest_edge=16)),
        ),
    ),
    "mistral3": dict(
        model="Mistral3ForConditionalGeneration",
        config=dict(
            text_config=dict(HEADS, model_type="mistral", sliding_window=None),
            vision_config=dict(
                TOWER, model_type="pixtral", head_dim=8, image_size=32, patch_size=4
            ),
            tie_word_embeddings=False,
        ),
        template="mistral_large_4",
        end="</s>",
        tokens=dict(image_token="[IMG]"),
        more=[
            "[IMG_BREAK]",
            "[IMG_END]",
            "[INST]",
            "[/INST]",
            "[SYSTEM_PROMPT]",
            "[/SYSTEM_PROMPT]",
        ]
        + ["<s>", "[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"],
        ids=dict(image_token_index="image_token"),
        processor=("PixtralProcessor", dict(patch_size=4, spatial_merge_size=2)),
        images=("PixtralImageProcessorPil", dict(size=dict(longest_edge=32), patch_size=4)),
    ),
    "qwen3_vl": QWEN
    | dict(
        model="Qwen3VLForConditionalGeneration",
        config=dict(
            text_config=dict(HEADS, rope_parameters=dict(MROPE, mrope_section=[4, 2, 2])),
            vision_config=dict(QWEN_TOWER, deepstack_visual_indexes=[0]),
        ),
        template="qwen3_vl",
    ),
    "qwen3_5": QWEN
    | dict(
        model="Qwen3_5ForConditionalGeneration",
        config=dict(text_config=DELTA, vision_config=QWEN_TOWER),
        template="qwen3_5_nothink",
        more=["<think>", "</think>"],
    ),
    "gemma3": dict(
        model="Gemma3ForConditionalGeneration",
        config=dict(
            text_config=dict(HEADS, layer_types=[S, A], sliding_window=8, query_pre_attn_scalar=16),
            vision_config=dict(TOWER, image_size=16, patch_size=4, vision_use_head=False),
            mm_tokens_per_image=16,
        ),
        template="gemma3",
        end="<end_of_turn>",
        tokens=dict(
            image_token="<image_soft_token>",
            boi_token="<start_of_image>",
            eoi_token="<end_of_image>",
        ),
        more=["<start_of_turn>"],
        ids={f"{name}_token_index": f"{name}_token" for name in ("image", "boi", "eoi")},
        processor=("Gemma3Processor", dict(image_seq_length=16)),
        images=("Gemma3ImageProcessorPil", dict(HALVES, size=dict(height=16, width=16))),
    ),
    "gemma4": dict(
        model="Gemma4ForConditionalGeneration",
        config=dict(
            text_config=dict(
                GEMMA4, hidden_size_per_layer_input=8, use_bidirectional_attention="vision"
            ),
            vision_config=dict(
                TOWER,
                num_key_value_heads=2,
                head_dim=8,
                patch_size=2,
                pooling_kernel_size=2,
                position_embedding_size=64,
            ),
        ),
        template="gemma4",
        end="<turn|>",
        tokens=dict(
            image_token="<|image|>",
            boi_token="<|image>",
            eoi_token="<image|>",
            video_token="<|video|>",
            audio_token="<|audio|>",
            boa_token="<|audio>",
            eoa_token="<audio|>",
        ),
        more=["<|turn>", "<|channel>", "<channel|>"],
        ids={f"{name}_token_id": f"{name}_token" for name in ("image", "boi", "eoi", "video")},
        processor=("Gemma4Processor", {}),
        images=(
            "Gemma4ImageProcessorPil",
            dict(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70),
        ),
    ),
}
# The same wrapper around a language model that only the transformers backbone runs.
FAMILIES["ministral3"] = copy.deepcopy(FAMILIES["mistral3"])
FAMILIES["ministral3"]["config"]["text_config"] = dict(MINISTRAL, model_type="ministral3")
# As in the real model, three blocks come before the first with attention.
FAMILIES["qwen3_5-deep"] = copy.deepcopy(FAMILIES["qwen3_5"])
FAMILIES["qwen3_5-deep"]["config"]["text_config"] |= dict(
    num_hidden_layers=4, layer_types=["linear_attention"] * 3 + [A]
)
VOCAB = 352


def _tokenizer(family):
    backend = Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    end = family.get("end", "<|im_end|>")
    backend.add_special_tokens([end, *family["tokens"].values(), *family.get("more", [])])
    template = family.get("template_text")
    if template is None:
        path = resources.files("trl") / "chat_templates" / f"{family['template']}.jinja"
        template = path.read_text()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|endoftext|>",
        eos_token=end,
        pad_token="<|endoftext|>",
        extra_special_tokens=family["tokens"],
        chat_template=template,
    )


def random_model(kind, **changes):
    family = FAMILIES[kind] | changes
    tokenizer = _tokenizer(family)
    settings = copy.deepcopy(family["config"])
    settings["text_config"] |= dict(vocab_size=VOCAB, eos_token_id=tokenizer.eos_token_id)
    if "vocab_size_per_layer_input" in settings["text_config"]:
        settings["text_config"]["vocab_size_per_layer_input"] = VOCAB
    for key, name in family["ids"].items():
        settings[key] = tokenizer.convert_tokens_to_ids(family["tokens"][name])
    model_class = getattr(transformers, family["model"])
    torch.manual_seed(1)
    model = model_class(model_class.config_class(**settings))
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.ndim > 1:
                tensor.normal_(0, tensor[0].numel() ** -0.5)
            else:
                tensor += 0.1 * torch.randn_like(tensor)
            if kind == "gemma4" and name.endswith("q_norm.weight"):
                tensor /= 4  # its attention has no other scale
    return model.eval()


def saved(zoo, kind, dtype=torch.float32):
    """Returns the folder of a model with its tokenizer and its processor's files."""
    folder = zoo.root / f"vision-{kind}-{dtype}"
    if not folder.exists():
        write_model(folder, kind, dtype)
    return folder


def write_model(folder, kind, dtype, **changes):
    """`changes` replace parts of the family's description."""
    family = FAMILIES[kind] | changes
    random_model(kind, **changes).to(dtype).save_pretrained(folder)
    _tokenizer(family).save_pretrained(folder)
    name, settings = family["images"]
    getattr(transformers, name)(**settings).save_pretrained(folder)
    name, settings = family["processor"]
    (folder / "processor_config.json").write_text(json.dumps(dict(settings, processor_class=name)))


def stock_processor(folder, **kwargs):
    """Opens a folder's processor as transformers does, but without torchvision and so video."""
    if not find_spec("torchvision"):
        pixtral = "transformers.models.pixtral"
        sys.modules.setdefault(
            f"{pixtral}.image_processing_pixtral",
            importlib.import_module(f"{pixtral}.image_processing_pil_pixtral"),
        )
    name = json.loads((folder / "processor_config.json").read_text())["processor_class"]
    module = importlib.import_module(f"transformers.{transformers._class_to_module[name]}")
    kind = getattr(module, name)
    absent = {
        part: False
        for part in kind.get_attributes()
        if part in ("video_processor", "feature_extractor")
    }
    with patch.object(kind, "check_argument_for_proper_class", lambda *_: None):
        processor = kind.from_pretrained(folder, **absent, **kwargs)
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor


def noise(seed, size=(24, 16)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels)


def record(question, answer, *images):
    """Returns a record in TRL's form, with the images before the question."""
    asked = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    messages = [
        {"role": "user", "content": asked},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]
    return {"messages": messages, "images": list(images)}


def write_records(folder):
    """Writes records that share images, differ only in an image, have two, or have none."""
    noise(0).save(folder / "a.png")
    noise(1).save(folder / "b.png")
    noise(2, (16, 40)).save(folder / "tall.png")
    records = [
        record("what is it", "a red thing", "a.png"),
        record("what is on it", "some dots and more dots", "a.png"),
        record("where is it", "over there", "a.png"),
        record("what is it", "a red thing", "b.png"),
        record("how do they differ", "one is tall", "a.png", "tall.png"),
        record("how do they differ", "in their order", "tall.png", "a.png"),
        record("what is it", "there is no image"),
    ]
    path = folder / "records.jsonl"
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path, records


def stock_inputs(processor, messages, images, answer=None):
    """Returns the processor's tensors for a prompt, or with an `answer` also their labels."""
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    options = dict(
        images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
    )
    prompt = processor(text=[text], **options)
    if answer is None:
        return dict(prompt)
    whole = processor.apply_chat_template([*messages, answer], tokenize=False)
    end = processor.tokenizer.eos_token
    assert whole.startswith(text)
    inputs = dict(processor(text=[whole[: whole.rindex(end)] + end], **options))
    labels = inputs["input_ids"].clone()
    labels[:, : prompt["input_ids"].shape[1]] = -100
    return inputs | {"labels": labels}


def stock_loss(model, processor, records, folder):
    """Returns the mean loss of the answers' tokens, with each record alone."""
    losses = []
    for each in records:
        *messages, answer = each["messages"]
        images = [Image.open(folder / name) for name in each["images"]]
        inputs = stock_inputs(processor, messages, images, answer)
        labels = inputs.pop("labels")[0, 1:]
        logits = model(**inputs, use_cache=False).logits[0, :-1].float()
        losses.append(
            torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels >= 0]
        )
    return torch.cat(losses).mean()
