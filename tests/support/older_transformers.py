"""Run as a script under transformers 4: reads each folder as a user would, and saves the result."""

import json
import sys
from pathlib import Path


def read(case):
    import torch
    import transformers

    assert transformers.__version__.startswith("4.57")
    folder = case["folder"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        case["messages"], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    tokens = inputs["input_ids"][0].tolist()
    result = {"tokens": tokens, "inputs": sorted(inputs), "text": tokenizer.decode(tokens)}
    if case["runs"]:
        name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
        model = getattr(transformers, name).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        with torch.no_grad():
            result["logits"] = model.eval()(**inputs).logits[0, -1].tolist()
    return result


def main():
    path = Path(sys.argv[1])
    results = {}
    for name, case in json.loads(path.read_text()).items():
        try:
            results[name] = read(case)
        except Exception as error:
            results[name] = {"error": repr(error)}
    path.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
