"""The start-up proof: it steps down for each fault that we plant in a model, and says why."""

import json

import pytest
import torch
import transformers
from transformers.models.granite import modeling_granite as granite

from finetune.config.parsing import config_from
from finetune.errors import UserError
from finetune.weights import transformers_model
from finetune.weights.opening import open_base
from model.hf import replacements
from model.hf.proof import prove
from model.hf.stock import Unsupported
from tests.support import stock
from tests.support.against_peft import RUN_SETTINGS, compare
from tests.support.launch import run

MLP_FORWARD = granite.GraniteMLP.forward


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    """A proof is kept by its config and versions, and a planted fault changes none of those."""
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path / "cache"))
    # Nor does it change its class, by which we remember whether a layer is a copy of Llama's.
    replacements._is_copy.cache_clear()
    yield
    replacements._is_copy.cache_clear()


def settings(**changes):
    """At a real size, which the proof has to shrink."""
    return transformers.GraniteConfig(**changes).to_dict()


def plant(monkeypatch, change):
    def forward(self, x):
        return MLP_FORWARD(self, change(self, x))

    monkeypatch.setattr(granite.GraniteMLP, "forward", forward)


def previous_token(x):
    return torch.nn.functional.pad(x, (0, 0, 1, 0))[:, :-1]


def test_a_model_without_a_fault_gets_everything_and_no_seed_changes():
    before = torch.get_rng_state()
    found = prove(settings(logits_scaling=8.0))
    assert (found.sharing, found.reason) == ("trees", None)
    assert found.chunks_head and found.caches and found.static_shapes
    assert torch.equal(before, torch.get_rng_state())


def test_a_leak_between_samples_makes_each_run_alone_and_exactly(
    zoo, tmp_path, monkeypatch, capsys
):
    plant(monkeypatch, lambda _, x: x + 0.05 * previous_token(x))
    config = zoo.config(tmp_path / "run", stock.saved(zoo, "granite"), no_eval=True) | RUN_SETTINGS
    run(config)
    warning = "Each sample runs alone, which is exact but slower: in a pack, logits differ by"
    assert warning in capsys.readouterr().err
    errors = compare(config_from(config), ranks=1)
    assert errors.loss < 1e-5 and errors.gradient < 5e-4


def test_a_leak_between_branches_alone_leaves_packs(monkeypatch):
    layer_forward = granite.GraniteDecoderLayer.forward

    def forward(self, x, position_ids, **kwargs):
        x = x + 0.1 * previous_token(x) * (position_ids > 0)[..., None]
        return layer_forward(self, x, position_ids=position_ids, **kwargs)

    monkeypatch.setattr(granite.GraniteDecoderLayer, "forward", forward)
    found = prove(settings())
    assert found.sharing == "packs" and found.reason.startswith("in a prefix tree, logits differ")
    assert found.static_shapes and not found.caches


def test_a_leak_in_the_gradients_alone_is_found(monkeypatch):
    plant(monkeypatch, lambda _, x: x + previous_token(x - x.detach()))
    found = prove(settings())
    assert found.sharing == "samples" and "the gradient of" in found.reason


def test_a_leak_that_starts_at_a_length_unknown_to_us_is_found(monkeypatch):
    def change(module, x):
        return x * (1 + (torch.arange(x.shape[1]) >= module.config.warm_from))[:, None]

    plant(monkeypatch, change)
    assert prove(settings(warm_from=8192)).sharing == "samples"


def test_a_leak_in_one_late_kind_of_block_is_found(monkeypatch):
    layer_init = granite.GraniteDecoderLayer.__init__

    def init(self, config, layer_idx):
        layer_init(self, config, layer_idx)
        self.mlp.looks_back = layer_idx == 20

    monkeypatch.setattr(granite.GraniteDecoderLayer, "__init__", init)
    plant(monkeypatch, lambda module, x: x + module.looks_back * previous_token(x))
    assert prove(settings()).sharing == "samples"


@pytest.mark.parametrize("needed_depth", [0, 10])
def test_a_leak_in_the_last_block_alone_is_found(monkeypatch, needed_depth):
    """A shallower copy is proven only where it has that block too."""
    layer_init = granite.GraniteDecoderLayer.__init__

    def init(self, config, layer_idx):
        layer_init(self, config, layer_idx)
        self.mlp.looks_back = layer_idx + 1 == config.num_hidden_layers >= needed_depth

    monkeypatch.setattr(granite.GraniteDecoderLayer, "__init__", init)
    plant(monkeypatch, lambda module, x: x + module.looks_back * previous_token(x))
    assert prove(settings(num_hidden_layers=10)).sharing == "samples"


def test_a_model_that_sees_ahead_is_refused(monkeypatch):
    plant(monkeypatch, lambda _, x: x + x.mean(1, keepdim=True))
    with pytest.raises(Unsupported, match="its tokens see those that follow them"):
        prove(settings())


def test_a_head_that_does_more_than_the_config_says_is_the_models_own(
    zoo, tmp_path, monkeypatch, capsys
):
    whole_forward = granite.GraniteForCausalLM.forward

    def forward(self, **kwargs):
        outputs = whole_forward(self, **kwargs)
        outputs.logits = outputs.logits + outputs.logits.roll(1, -1).sin()
        return outputs

    monkeypatch.setattr(granite.GraniteForCausalLM, "forward", forward)
    config = zoo.config(tmp_path / "run", stock.saved(zoo, "granite"), no_eval=True) | RUN_SETTINGS
    run(config)
    said = capsys.readouterr().err
    assert "The model's own head" in said and "runs alone" not in said
    errors = compare(config_from(config), ranks=1)
    assert errors.loss < 1e-5 and errors.gradient < 5e-4


@pytest.mark.parametrize("in_stock_copy", [True, False])
def test_a_shortage_of_memory_is_not_kept_as_a_fault(zoo, monkeypatch, in_stock_copy):
    base = str(stock.saved(zoo, "granite"))
    shortages = [RuntimeError("DefaultCPUAllocator: can't allocate memory")]

    def run_out_once(mlp, x):
        if shortages and (type(mlp.up_proj) is torch.nn.Linear) == in_stock_copy:
            raise shortages.pop()
        return x

    plant(monkeypatch, run_out_once)
    with pytest.raises(UserError, match="ran out of memory while checking a small copy"):
        open_base(base)
    assert open_base(base).backbone.findings.sharing == "trees"


def test_a_proof_is_kept_for_its_config_and_version(zoo, tmp_path, monkeypatch):
    proven = []
    monkeypatch.setattr(
        transformers_model, "prove", lambda config: proven.append(config) or prove(config)
    )
    base = str(stock.saved(zoo, "granite"))
    first = open_base(base).backbone.findings
    assert open_base(base).backbone.findings == first and len(proven) == 1
    (kept,) = (tmp_path / "cache" / "proofs").iterdir()
    kept.write_text("{")
    assert open_base(base).backbone.findings == first and len(proven) == 2
    open_base(str(stock.saved(zoo, "granite", residual_multiplier=0.3)))
    monkeypatch.setattr(transformers_model.transformers, "__version__", "5.99.0")
    open_base(base)
    assert len(proven) == 4


@pytest.mark.parametrize(
    "config, message",
    [
        (
            dict(model_type="new", auto_map={"AutoConfig": "code.Config"}),
            "new is not in transformers",
        ),
        (dict(model_type="t5"), "t5 is not a causal language model"),
        (
            dict(model_type="granite", architectures=["GraniteForSequenceClassification"]),
            "not a causal",
        ),
        (dict(model_type="bert"), "bert can't be trained here, since its tokens see"),
        (dict(model_type="granite", hidden_size="wide"), "is not a valid config"),
    ],
)
def test_what_is_no_causal_model_of_transformers_is_refused_by_name(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        open_base(str(tmp_path))


def test_neither_a_models_code_nor_a_kernel_that_it_names_is_run(zoo, tmp_path):
    config = json.loads((stock.saved(zoo, "granite") / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config["attn_implementation"] = "no-such/kernel"
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    assert open_base(str(tmp_path)).backbone.shares_prefixes


def test_a_layer_that_no_gradient_reaches_is_not_adapted(monkeypatch):
    def forward(self, x):
        return self.down_proj((self.gate_proj(x) > 0) * self.up_proj(x))

    monkeypatch.setattr(granite.GraniteMLP, "forward", forward)
    linears = {name.rpartition(".")[2] for name in prove(settings()).linears}
    assert "up_proj" in linears and "gate_proj" not in linears


def test_every_list_of_blocks_is_proven_and_adapted():
    """HRM has two stacks of like blocks, and the first alone would seem to have every kind."""
    config = transformers.CONFIG_MAPPING["hrm_text"](num_hidden_layers=4).to_dict()
    stacks = {name.split(".")[1] for name in prove(config).linears if "." in name}
    assert stacks == {"L_module", "H_module"}
