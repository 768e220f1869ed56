"""A released commit's own code trains each case in a JSON file, all in one launch.

This text runs in that commit's folder, so every import in it is of that commit.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import finetune
from finetune.errors import start_logging
from utils import extend_model_vocab


def main(worker_name, cases_file):
    """Beside the worker's keys, a case may have one of these:

    extend: the arguments that make its model. from_data: the --data that its config is chosen for.
    """
    assert Path(finetune.__file__).is_relative_to(Path.cwd())
    worker = import_module(worker_name)
    start_logging()
    runtime = worker.start_runtime("cpu", None)
    for case in json.loads(Path(cases_file).read_text()):
        arguments = case.pop("extend", None)
        if arguments and not Path(case["model_id_or_path"]).exists():
            extend_model_vocab.main([*arguments, "--extended_model_ckpt", case["model_id_or_path"]])
        if data := case.pop("from_data", None):
            from finetune.choosing.config_file import Task, config_in_run_folder

            from finetune.config.parsing import read_keys

            task = Task(case["model_id_or_path"], data)
            flags = [("run_dir", case["run_dir"]), ("num_epochs", 2), ("sample_max_tokens", 2)]
            case |= read_keys(config_in_run_folder(task, flags, None))
        worker.run_case(case, runtime)


if __name__ == "__main__":
    main(*sys.argv[1:])
