"""Tiny models and data. Weights are random, norms included: defaults hide swapped tensors."""

import json
import random
import shutil
from functools import cache
from importlib import resources
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 331  # odd, and a few more than the tokenizer has
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = [
    "river",
    "stone",
    "green",
    "seven",
    "under",
    "lamp",
    "quick",
    "north",
    "bread",
    "window",
    "slow",
    "music",
]
SIZES = dict(
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    vocab_size=VOCAB,
    max_position_embeddings=512,
)
GQA = dict(SIZES, num_key_value_heads=2, intermediate_size=128)
LLAMA3 = dict(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128)
GEMMA3 = dict(
    GQA,
    head_dim=32,
    num_hidden_layers=6,
    sliding_window=8,
    query_pre_attn_scalar=32,
    rope_scaling=dict(rope_type="linear", factor=8.0),
)
FAMILIES = {
    "llama": ("llama", dict(GQA, rope_theta=5e4)),
    "llama-tied-deep": (
        "llama",
        dict(GQA, num_hidden_layers=5, tie_word_embeddings=True, rope_theta=5e4),
    ),
    "llama3": ("llama", dict(GQA, rope_scaling=LLAMA3, rope_theta=5e5, tie_word_embeddings=True)),
    "llama-biased": (
        "llama",
        dict(
            GQA,
            attention_bias=True,
            mlp_bias=True,
            rope_scaling=dict(rope_type="linear", factor=2.0),
        ),
    ),
    "mistral": ("mistral", dict(GQA, head_dim=32, sliding_window=None, rope_theta=1e6)),
    "mistral-window": ("mistral", dict(GQA, sliding_window=8)),
    "mixtral": ("mixtral", dict(GQA, num_local_experts=4, num_experts_per_tok=2, sliding_window=8)),
    "qwen2": ("qwen2", dict(GQA, use_sliding_window=True, sliding_window=8, max_window_layers=1)),
    "qwen2-yarn": ("qwen2", dict(GQA, rope_scaling=YARN, tie_word_embeddings=True)),
    "qwen3": ("qwen3", dict(GQA, head_dim=32)),
    "qwen3-moe": (
        "qwen3_moe",
        dict(
            GQA, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, norm_topk_prob=True
        ),
    ),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        dict(
            GQA, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, mlp_only_layers=[0]
        ),
    ),
    "gemma": ("gemma", dict(GQA, head_dim=32, num_key_value_heads=1)),
    "gemma2": (
        "gemma2",
        dict(
            GQA,
            head_dim=32,
            sliding_window=8,
            query_pre_attn_scalar=32,
            attn_logit_softcapping=2.0,
            final_logit_softcapping=3.0,
        ),
    ),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3-vision": (
        "gemma3",
        dict(
            text_config=dict(GEMMA3, query_pre_attn_scalar=20),
            mm_tokens_per_image=1,
            image_token_index=330,
            boi_token_index=329,
            eoi_token_index=328,
            vision_config=dict(
                hidden_size=8,
                intermediate_size=8,
                num_hidden_layers=1,
                num_attention_heads=1,
                image_size=4,
                patch_size=2,
            ),
        ),
    ),
    "mistral3-vision": (
        "mistral3",
        dict(
            text_config=dict(
                GQA, model_type="mistral", head_dim=32, sliding_window=None, rope_theta=1e9
            ),
            tie_word_embeddings=False,
            image_token_index=330,
            vision_config=dict(
                model_type="pixtral",
                hidden_size=8,
                intermediate_size=8,
                num_hidden_layers=1,
                num_attention_heads=1,
            ),
        ),
    ),
    "falcon": ("falcon", SIZES),
    "falcon-40b": ("falcon", dict(SIZES, new_decoder_architecture=True, num_kv_heads=2)),
    "falcon-serial": ("falcon", dict(SIZES, parallel_attn=False, multi_query=False, bias=True)),
}


def sentence(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def chat(question, answer, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return {
        "messages": [
            *opening,
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    }


def chats(count, seed=0):
    rng = random.Random(seed)
    systems = [None, "green lamp under north window"]
    return [
        chat(sentence(rng, 1, 6), sentence(rng, 1, 14), rng.choice(systems)) for _ in range(count)
    ]


def branching_chats(count, seed=0):
    """Each goes on from some part of an earlier one, in its prompt or in its answer."""
    rng = random.Random(seed)
    earlier = [sentence(rng, 30, 30).split() for _ in range(2)]
    for _ in range(count):
        stem = rng.choice(earlier)[: rng.randint(4, 40)]
        earlier.append(stem + sentence(rng, 1, 14).split())
    return [chat(" ".join(words[:12]), " ".join(words[12:]) or "stone") for words in earlier[2:]]


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@cache
def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=326,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" " + " ".join(WORDS), "user\nassistant\nsystem"] * 3, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=special[0],
        eos_token=special[2],
        pad_token=special[2],
        chat_template=TEMPLATE,
    )


def mistral_file(name):
    return Path(str(resources.files("mistral_common") / "data" / name))


V1, V3 = "tokenizer.model.v1", "mistral_instruct_tokenizer_240323.model.v3"


def auto_class(config):
    has_causal_class = config.model_type != "mistral3"
    return (
        transformers.AutoModelForCausalLM
        if has_causal_class
        else transformers.AutoModelForImageTextToText
    )


def random_model(family, **changes):
    kind, settings = FAMILIES[family]
    ids = dict(bos_token_id=0, eos_token_id=2, pad_token_id=None)
    config = transformers.AutoConfig.for_model(
        kind, **json.loads(json.dumps(settings | ids | changes))
    )
    model = auto_class(config).from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight") and "gemma" not in kind
            spread = 0.2 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * spread + is_gain)
    return model.eval()


def load_hf(folder, dtype=torch.float32):
    kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def native_tensors(hf_folder):
    """Mistral's names and row order, written out so that our own tables are not the oracle."""
    from safetensors.torch import load_file

    config = transformers.AutoConfig.from_pretrained(hf_folder)
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    renames = [
        ("model.embed_tokens", "tok_embeddings"),
        ("lm_head", "output"),
        ("model.", ""),
        ("self_attn", "attention"),
        ("input_layernorm", "attention_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("mlp", "feed_forward"),
        ("block_sparse_moe", "feed_forward"),
        ("gate_proj", "w1"),
        ("down_proj", "w2"),
        ("up_proj", "w3"),
        ("q_proj", "wq"),
        ("k_proj", "wk"),
        ("v_proj", "wv"),
        ("o_proj", "wo"),
    ]
    tensors = {}
    for name, tensor in load_file(Path(hf_folder, "model.safetensors")).items():
        for old, new in renames:
            name = name.replace(old, new)
        if ".wq." in name or ".wk." in name:
            rows = [
                row // head_dim * head_dim + row % head_dim // 2 + row % 2 * head_dim // 2
                for row in range(len(tensor))
            ]
            tensor = tensor[rows]
        tensors[name] = tensor
    params = dict(
        dim=config.hidden_size,
        n_layers=config.num_hidden_layers,
        head_dim=head_dim,
        hidden_dim=config.intermediate_size,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_key_value_heads,
        norm_eps=config.rms_norm_eps,
        vocab_size=config.vocab_size,
        rope_theta=config.rope_parameters["rope_theta"],
        sliding_window=getattr(config, "sliding_window", None),
    )
    if config.model_type == "mixtral":
        params["moe"] = dict(
            num_experts=config.num_local_experts, num_experts_per_tok=config.num_experts_per_tok
        )
    return tensors, params


class Zoo:
    def __init__(self, root):
        self.root = root
        self.train = write_jsonl(root / "train.jsonl", chats(60))
        self.eval = write_jsonl(root / "eval.jsonl", chats(7, seed=1))

    def _folder(self, *parts):
        return self.root / "-".join(map(str, parts))

    def hf(self, family="llama", dtype=torch.float32, **changes):
        folder = self._folder(family, dtype, *changes.keys(), *changes.values())
        if not folder.exists():
            random_model(family, **changes).to(dtype).save_pretrained(folder)
            tokenizer().save_pretrained(folder)
        return folder

    def mistral(self, family="mistral", vocab_size=32768, pth=False):
        """A model in Mistral's format, and the same model in Hugging Face's."""
        twin, folder = (
            self.hf(family, vocab_size=vocab_size),
            self._folder("native", family, vocab_size, pth),
        )
        if not folder.exists():
            folder.mkdir()
            tensors, params = native_tensors(twin)
            (folder / "params.json").write_text(json.dumps(params))
            if pth:
                torch.save(tensors, folder / "consolidated.00.pth")
            else:
                save_file(tensors, folder / "consolidated.safetensors")
            old = vocab_size == 32000
            shutil.copy(
                mistral_file(V1 if old else V3),
                folder / ("tokenizer.model" if old else "tokenizer.model.v3"),
            )
        return folder, twin

    def config(self, run_dir, model=None, **changes):
        """Dotted keys are written with two underscores."""
        config = {
            "model_id_or_path": str(model or self.hf()),
            "run_dir": str(run_dir),
            "data": {"instruct_data": self.train, "eval_instruct_data": self.eval},
            "seq_len": 96,
            "max_steps": None if "num_epochs" in changes else 3,
            "no_eval": False,
            "device": "cpu",
            "checkpoint": True,  # as a large model needs, and `auto` never gives a tiny one
            "optim": {"lr": 3e-3},
            "lora": {"rank": 4, "scaling": None if "lora__alpha" in changes else 1.5},
        }
        for key, value in changes.items():
            *sections, name = key.split("__")
            target = config
            for section in sections:
                target = target.setdefault(section, {})
            target[name] = value
        return config
