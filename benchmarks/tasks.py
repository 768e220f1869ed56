"""Three small model-written tasks, each trained and scored by the two commands with no settings."""

import argparse
import calendar
import csv
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import SMOLLM, python

_TRAINED_ROWS = 200
_HELD_OUT_ROWS = 100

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
_FAULTS = {
    "plumbing": (
        "the tap keeps dripping",
        "the drain is blocked",
        "water is leaking from a pipe",
        "the toilet won't flush",
        "the sink is overflowing",
        "there is hardly any water pressure",
    ),
    "electrical": (
        "the lights keep flickering",
        "a socket gives off sparks",
        "the fuse blows every evening",
        "there is no power at all",
        "the light switch does nothing",
        "a bare wire hangs from the ceiling",
    ),
    "heating": (
        "the radiator stays cold",
        "the boiler won't start",
        "it is freezing even with the heat on",
        "the thermostat ignores its setting",
        "the heater makes no warmth",
        "the radiator is far too hot",
    ),
    "pests": (
        "we have seen mice",
        "ants are everywhere",
        "there is a wasps' nest",
        "cockroaches come out at night",
        "moths have got in",
        "something is gnawing behind the wall",
    ),
}
_ROOMS = ("kitchen", "bathroom", "hall", "cellar", "attic", "back room", "office", "stairwell")
_REPORTS = (
    "In the {room}, {fault}.",
    "Hello, since {day} {fault} in the {room}. Can someone come?",
    "Flat {flat} again: {fault}.",
    "Sorry to bother you, but {fault}. I am at home on {day}.",
    "I told you on {day} that {fault}, and nobody came to flat {flat}.",
)
_EVENTS = ("choir practice", "budget review", "fire drill", "book club", "stock count", "yoga")
_BOOKINGS = (
    "Book room {room} for {event} on {day} {month} {year}.",
    "On {month} {day}, {year} we need room {room} for {event}.",
    "Can {event} have room {room}? It is on {day} {month} {year}.",
    "Room {room}, please, for {event} ({month} {day}, {year}).",
)


def extraction(rng: random.Random) -> dict[str, str]:
    order = {"plant": rng.choice(_PLANTS), "count": rng.randint(2, 400), "town": rng.choice(_TOWNS)}
    rush = rng.choice(("", " by tomorrow", " when you can"))
    return {"message": rng.choice(_ORDERS).format(**order, rush=rush), "json": json.dumps(order)}


def classification(rng: random.Random) -> dict[str, str]:
    trade = rng.choice(list(_FAULTS))
    text = rng.choice(_REPORTS).format(
        fault=rng.choice(_FAULTS[trade]),
        room=rng.choice(_ROOMS),
        day=rng.choice(list(calendar.day_name)),
        flat=rng.randint(1, 60),
    )
    return {"text": text, "label": trade}


def rewriting(rng: random.Random) -> dict[str, str]:
    year, month, day = rng.randint(2024, 2031), rng.randint(1, 12), rng.randint(1, 28)
    event, room = rng.choice(_EVENTS), rng.randint(100, 499)
    request = rng.choice(_BOOKINGS).format(
        event=event, room=room, day=day, month=calendar.month_name[month], year=year
    )
    return {"request": request, "formatted": f"{year}-{month:02}-{day:02} | R{room} | {event}"}


TASKS = {task.__name__: task for task in (extraction, classification, rewriting)}


def write(task: Callable[[random.Random], dict[str, str]], train: Path, held_out: Path) -> None:
    """No row is in both."""
    rng = random.Random(0)
    unique: dict[str, dict[str, str]] = {}
    while len(unique) < _TRAINED_ROWS + _HELD_OUT_ROWS:
        row = task(rng)
        unique[str(row)] = row
    rows = list(unique.values())
    for path, own in ((train, rows[:_TRAINED_ROWS]), (held_out, rows[_TRAINED_ROWS:])):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--keep", type=Path, help="a new folder for the data and the runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            folder = (args.keep or Path(scratch)) / name
            folder.mkdir(parents=True)
            train, held_out, run = folder / "train.csv", folder / "held_out.csv", folder / "run"
            write(TASKS[name], train, held_out)
            start = time.perf_counter()
            python("finetune.train", "--model", args.model, "--data", train, "--run_dir", run)
            trained = time.perf_counter()
            python("utils.evaluate", "--checkpoint", run, "--data", held_out)
            base, tuned = json.loads((run / "evaluations/1.json").read_text())["models"]
            print(
                f"{name}: exact match {base['exact_match']:.0%} -> {tuned['exact_match']:.0%}; "
                f"{trained - start:.0f} s to train, {time.perf_counter() - trained:.0f} s to score",
                flush=True,
            )


if __name__ == "__main__":
    main()
