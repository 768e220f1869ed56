"""Draws made-up receipts, and writes a table that asks for each one's fields as JSON.

python make_receipts.py FOLDER
"""

import csv
import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SHOPS = ("Corner Bakery", "Harbour Books", "Maple Grocer", "North Cycles", "Quay Hardware")
GOODS = ("Bread", "Batteries", "Notebook", "Apples", "Tape", "Coffee", "Soap", "Candles")
QUESTION = "Write this receipt as JSON."
COUNTS = {"train": 240, "test": 60}


def price(cents: int) -> str:
    return f"{cents // 100}.{cents % 100:02}"


def receipt(rng: random.Random) -> tuple[Image.Image, dict[str, str]]:
    """Returns a receipt, and the fields that the model is to read from it."""
    goods = {name: rng.randint(100, 2500) for name in rng.sample(GOODS, rng.randint(1, 3))}
    day, month, year = rng.randint(1, 28), rng.randint(1, 12), rng.randint(2020, 2026)
    fields = {
        "shop": rng.choice(SHOPS),
        "number": str(rng.randint(1000, 9999)),
        "date": f"{year}-{month:02}-{day:02}",
        "total": price(sum(goods.values())),
    }
    details = [("Receipt", fields["number"]), ("Date", fields["date"])]
    rng.shuffle(details)
    lines = [(fields["shop"], ""), *details]
    lines += [(name, price(cents)) for name, cents in goods.items()]
    lines.append(("TOTAL", fields["total"]))

    paper = tuple(rng.randint(230, 255) for _ in range(3))
    image = Image.new("RGB", (400, 400), paper)
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(rng.randint(24, 30))
    left, top = rng.randint(15, 45), rng.randint(15, 45)
    for row, (name, value) in enumerate(lines):
        draw.text((left, top + 48 * row), name, fill="black", font=font)
        draw.text((400 - left, top + 48 * row), value, fill="black", font=font, anchor="ra")
    return image, fields


def main(folder: Path) -> None:
    rng = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for split, count in COUNTS.items():
        with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["image", "question", "answer"])
            for number in range(count):
                image, fields = receipt(rng)
                name = f"images/{split}_{number}.png"
                image.save(folder / name)
                table.writerow([name, QUESTION, json.dumps(fields)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
