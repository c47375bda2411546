"""Gives the examples of language models their rows: your file's, or made-up ones about orders."""

import json
import random
import sys
from pathlib import Path

NUMBERS = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
COLOURS = ["red", "green", "blue", "black", "white", "yellow"]
GOODS = ["lamps", "chairs", "kettles", "blankets", "ladders", "clocks", "mirrors", "baskets"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]


def order(number: int) -> tuple[str, str]:
    """Returns a customer's message and its summary."""
    choose = random.Random(number).choice
    count, colour, goods, day = choose(NUMBERS), choose(COLOURS), choose(GOODS), choose(DAYS)
    greeting = choose(["Hello.", "Good morning!", "Sorry to write again.", "We have just moved."])
    message = f"{greeting} I am at home on {day}, so please bring {count} {goods}, in {colour}."
    return message, f"{day}: {NUMBERS.index(count) + 2} {colour} {goods}"


def made_up(form: str, number: int) -> dict:
    message, summary = order(number)
    asked = {"role": "user", "content": f"Summarise this order. {message}"}
    answer = {"role": "assistant", "content": summary}
    wordy = {"role": "assistant", "content": f"The customer writes: {message}"}
    return {
        "messages": {"messages": [asked, answer]},
        "completion": {"prompt": f"summarize: {message}", "completion": summary},
        "preference": {"prompt": [asked], "chosen": [answer], "rejected": [wordy]},
        "pair": {"anchor": message, "positive": summary},
    }[form]


def load(form: str, count: int) -> list[dict]:
    """Reads the JSON Lines file that the command names, or else makes up `count` rows."""
    if len(sys.argv) < 2:
        return [made_up(form, number) for number in range(count)]
    lines = Path(sys.argv[1]).read_text(encoding="utf-8-sig").split("\n")
    return [json.loads(line) for line in lines if line.strip()]
