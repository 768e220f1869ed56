"""The keys for images, as flags, in a file and in a sweep."""

import pytest

from finetune.config.flags import flag_texts, read_flags
from finetune.config.parsing import config_with, load_config
from finetune.config.request import as_arguments, grid, read_axes, read_request
from finetune.errors import UserError

LEAST = {"model_id_or_path": "m", "run_dir": "r", "data": {"instruct_data": "d"}}
IN_A_FILE = """
model_id_or_path: m
run_dir: r
processor_kwargs:
  do_image_splitting: "false"
  size: {shortest_edge: 1e3, longest_edge: "4096"}
  image_mean: [0.5, 5e-1, 0.5]
lora: {vision: true}
data:
  instruct_data: d
  image_hosts: ["*.example.com", 127.0.0.1]
  columns: {images: 2024}
"""
AS_FLAGS = """
--processor_kwargs.do_image_splitting False --processor_kwargs.size {shortest_edge:~1e3}
--processor_kwargs.size.longest_edge=4096 --processor_kwargs.image_mean [0.5,0.5,0.5] --lora.vision
--data.image_hosts *.example.com,127.0.0.1 --data.columns.images 2024
"""


def test_flags_and_a_file_give_the_same_values(tmp_path):
    (tmp_path / "config.yaml").write_text(IN_A_FILE)
    flags = read_flags([word.replace("~", " ") for word in AS_FLAGS.split()])
    passed_on = read_flags(as_arguments(flags))
    configs = [config_with(LEAST, each, "") for each in (flags, passed_on)]
    for config in (load_config(tmp_path / "config.yaml"), *configs):
        assert config.processor_kwargs == {
            "do_image_splitting": False,
            "size": {"shortest_edge": 1000, "longest_edge": 4096},
            "image_mean": [0.5] * 3,
        }
        assert type(config.processor_kwargs["size"]["shortest_edge"]) is int
        assert config.lora.vision and config.data.columns == {"images": "2024"}
        assert config.data.image_hosts == ["*.example.com", "127.0.0.1"]


def test_a_sweep_varies_a_processors_setting_and_keeps_the_hosts_together():
    arguments = ["--processor_kwargs.max_pixels", "1e4,1e5", "--data.image_hosts", "a.test,b.test"]
    _, points = grid(LEAST, read_axes(flag_texts(arguments)), "")
    assert [point.config.processor_kwargs["max_pixels"] for point in points] == [10**4, 10**5]
    assert all(point.config.data.image_hosts == ["a.test", "b.test"] for point in points)


def test_a_second_flag_would_drop_a_host():
    with pytest.raises(UserError, match="given twice"):
        read_request(["c.yaml", "--data.image_hosts", "a.test", "--data.image_hosts", "b.test"])


@pytest.mark.parametrize(
    "key, ours", [("image_max_pixels", "processor_kwargs"), ("freeze_vision_tower", "lora.vision")]
)
def test_another_trainers_key_leads_to_ours(key, ours):
    with pytest.raises(UserError, match=ours):
        config_with(LEAST, [(key, 1)], "")
