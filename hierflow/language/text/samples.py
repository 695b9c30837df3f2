"""Small built-in sets of examples. All their text is model-written."""

import itertools
from pathlib import Path

from ..._core.checks import check_choice
from .examples import Example, read_examples

_THINGS = "lamp kettle jacket printer sofa camera bike phone desk watch heater tent"
_TICKETS = {
    "shipping": (
        "My {} has not arrived.",
        "Where is the {} I ordered?",
        "The courier lost my {}.",
        "Send the {} to a new address.",
        "The {} is a week late.",
    ),
    "billing": (
        "I paid twice for the {}.",
        "The invoice for my {} is wrong.",
        "You overcharged me for a {}.",
        "My card failed for the {}.",
        "I need a receipt for the {}.",
    ),
    "repairs": (
        "My {} is broken.",
        "The {} stopped working.",
        "Can you fix my {}?",
        "A part fell off the {}.",
        "There is a crack in my {}.",
    ),
    "sales": (
        "Do you sell a blue {}?",
        "Is the {} in stock?",
        "Which {} do you recommend?",
        "I want to buy a {}.",
        "Is there a larger {}?",
    ),
}
_NAMES = "Anna Ben Clara David Emma Frank Grace Henry Iris Jack Karen Leo Maria Noah"
_CITIES = "Paris Rome Oslo Cairo Tokyo Dublin Lima Berlin Madrid Boston Vienna Delhi"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_TRIPS = (
    "{name} flew to {city} on {day}.",
    "On {day}, {name} left for {city}.",
    "{city} is where {name} went on {day}.",
)


def sample_examples(task: str = "harbour") -> list[Example]:
    """A built-in, model-written set of pairs.

    `"harbour"` has 48 questions about a made-up harbour, answered in a log's style. `"routing"` has
    240 support tickets, each with its team and item as JSON. `"extraction"` has 3,528 sentences
    about a trip, each with its three facts in order.
    """
    check_choice("task", task, ("harbour", "routing", "extraction"))
    if task == "routing":
        return [
            Example(f"Ticket: {text.format(thing)}\nRoute:", f' {{"{team}": "{thing}"}}')
            for team, texts in _TICKETS.items()
            for text, thing in itertools.product(texts, _THINGS.split())
        ]
    if task == "extraction":
        trips = itertools.product(_TRIPS, *map(str.split, (_NAMES, _CITIES, _DAYS)))
        return [
            Example(trip.format(name=name, city=city, day=day) + " =>", f" {city} | {day} | {name}")
            for trip, name, city, day in trips
        ]
    return read_examples(Path(__file__).with_name("sample.jsonl"))


def other_text() -> list[Example]:
    """English sentences on many subjects, which stand for text of no special task."""
    return read_examples(Path(__file__).with_name("other_text.txt"))
