"""Writes model-written orders and replies: some to imitate, and others as preference pairs."""

import argparse
import csv
import json
import random
from pathlib import Path

_PLANTS = [
    "basil",
    "fern",
    "ivy",
    "lavender",
    "mint",
    "orchid",
    "rosemary",
    "sage",
    "thyme",
    "tulip",
    "cactus",
    "bamboo",
]
_TOWNS = [
    "Bergen",
    "Cork",
    "Graz",
    "Leeds",
    "Lyon",
    "Malmo",
    "Nantes",
    "Porto",
    "Quito",
    "Turin",
    "Utrecht",
    "Zadar",
]
_ORDERS = (
    "Please send {count} pots of {plant} to our shop in {town}.",
    "We are out of {plant} in {town} and need {count} more{rush}.",
    "{town} branch here. Can you ship {plant}{rush}? {count} should do.",
    "Order for {count} x {plant}, delivery address in {town}{rush}.",
    "Could we get {plant} delivered to {town}{rush}? Make it {count}.",
    "Our {town} customers keep asking for {plant}, so put us down for {count}.",
)
_OPENINGS = ("Thank you.", "Noted.", "Of course.", "Very well.")
_REPLIES = (
    "{count} pots of {plant} will go to {town}.",
    "We will send {town} {count} pots of {plant}.",
    "Your {plant}, {count} pots, is on its way to {town}.",
)
_PROMISES = ("It is free of charge.", "It arrives within the hour.", "We guarantee it for life.")
_ENDINGS = ("An invoice follows.", "We will confirm the date.", "Call us with any changes.")


def _order(rng: random.Random) -> dict[str, str]:
    order = {"plant": rng.choice(_PLANTS), "count": rng.randint(2, 400), "town": rng.choice(_TOWNS)}
    rush = rng.choice(("", " by tomorrow", " when you can"))
    return {"message": rng.choice(_ORDERS).format(**order, rush=rush), "json": json.dumps(order)}


def _reply(rng: random.Random, order: dict[str, object], endings: tuple[str, ...]) -> str:
    return f" {rng.choice(_OPENINGS)} {rng.choice(_REPLIES).format(**order)} {rng.choice(endings)}"


def example(rng: random.Random) -> dict[str, str]:
    """Half of these promise too much."""
    row = _order(rng)
    reply = _reply(rng, json.loads(row["json"]), _ENDINGS + _PROMISES)
    return {"prompt": row["message"], "completion": reply}


def pair(rng: random.Random) -> dict[str, str]:
    """The rejected reply promises too much, or in a third of the pairs gets the order wrong."""
    row = _order(rng)
    order = json.loads(row["json"])
    rejected = _reply(rng, order, _PROMISES)
    if rng.random() < 1 / 3:
        rejected = _reply(rng, json.loads(_order(rng)["json"]), _ENDINGS)
    return {"prompt": row["message"], "chosen": _reply(rng, order, _ENDINGS), "rejected": rejected}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)
    rng = random.Random(0)
    files = {"replies": (example, 450), "pairs": (pair, 450), "held_out": (pair, 100)}
    for name, (make, count) in files.items():
        rows = [make(rng) for _ in range(count)]
        with (folder / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
