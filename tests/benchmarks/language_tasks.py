"""The tasks of the benchmarks, and prompts that belong to none. All the text is model-written."""

import itertools

import numpy as np

import hierflow as hf

TASKS = ("routing", "extraction")
UNRELATED_PROMPTS = (
    "Name three rivers in Africa.",
    "How many legs does a spider have?",
    "import numpy as np",
    "The recipe calls for two eggs and",
    "Summarise the plot of Hamlet.",
    "What is 17 times 23?",
    "Breaking news: the prime minister",
    "I feel tired all the time.",
    "Translate into German: where is the station?",
    "List the planets in order.",
    "Chapter One",
    "Can dogs eat chocolate?",
    "The meeting is postponed until",
    "Give me a name for a bakery.",
    "<html><head><title>",
    "Who painted the Mona Lisa?",
    "Photosynthesis is the process by which",
    "Question: what is a prime number?\nAnswer:",
    "Happy birthday to my best friend!",
    "Sort these numbers: 5, 2, 9",
)

# A labelling task has a layout for its prompts, one for its answers, and for each label some
# wordings and the words that fill them. A string stands for its parts between bars.
_GOODS = "The film was {}.|What a {} meal.|I found the book {}.|The hotel was {} from the start.|\
Honestly, a {} phone.|We thought the show was {}.|The service here is {}.|Such a {} album."
_NEWS = "We talked about the {} all evening.|The {} was in the news today.|I read a story on the \
{}.|Everyone is asking about the {}.|What happened to the {}?|She wrote a report about the {}."
_ORDERS = "lamp|sofa|ticket|room|table|parcel|flight|course|laptop|taxi"
LABELLING = {
    "reviews": (
        "Review: {}\nSentiment:",
        " {}",
        {
            "positive": (
                _GOODS,
                "great|wonderful|superb|lovely|brilliant|delightful|perfect|fine|\
charming|splendid|fantastic|pleasant",
            ),
            "negative": (
                _GOODS,
                "bad|terrible|dull|horrible|poor|dreadful|boring|useless|nasty|\
disappointing|mediocre|lousy",
            ),
        },
    ),
    # Nothing marks the end of these prompts, and no space opens the answers.
    "topics": (
        "{}",
        "{}",
        {
            "sport": (
                _NEWS,
                "football match|tennis final|marathon|goalkeeper|league|cup|coach|race",
            ),
            "food": (_NEWS, "soup|pasta|cheese|bakery|dessert|recipe|salad|roast chicken"),
            "money": (_NEWS, "bank|tax|loan|stock market|budget|mortgage|pension|interest rate"),
            "weather": (_NEWS, "storm|rain|snow|heat wave|fog|frost|wind|thunder"),
        },
    ),
    # The last two played no part in the choice of the defaults.
    "intents": (
        "Customer: {}\nIntent:",
        " {}",
        {
            "cancel": (
                "Please cancel the {}.|I no longer want the {}.|Drop my order for the {}.|\
Call off the {}, please.|Forget about the {}.|I changed my mind on the {}.",
                _ORDERS,
            ),
            "price": (
                "How much is the {}?|What does the {} cost?|Is the {} expensive?|\
Tell me the fee for the {}.|Any discount on the {}?|I need a quote for the {}.",
                _ORDERS,
            ),
            "thanks": (
                "Thank you for the {}.|I am grateful for the {}.|Many thanks for my {}!|\
Cheers for the {}.|I appreciate the {}.|You were so kind about the {}.",
                _ORDERS,
            ),
        },
    ),
    "kinds": (
        "{} ->",
        " {}",
        {
            "A": (_NEWS, "dog|horse|tiger|rabbit|eagle|whale|cow|monkey|sheep|fox"),
            "B": (_NEWS, "truck|bus|train|ship|bicycle|plane|tractor|van|tram|ferry"),
            "C": (_NEWS, "doctor|teacher|lawyer|nurse|farmer|judge|baker|pilot|actor|priest"),
        },
    ),
}


def examples_of(task):
    if task not in LABELLING:
        return hf.language.sample_examples(task)
    prompt, answer, labels = LABELLING[task]
    return [
        hf.language.Example(prompt.format(wording.format(word)), answer.format(label))
        for label, (wordings, words) in labels.items()
        for wording, word in itertools.product(wordings.split("|"), words.split("|"))
    ]


def draw(task, seed, sizes):
    """Disjoint random sets of these sizes."""
    pairs = examples_of(task)
    order = np.random.default_rng(seed).permutation(len(pairs))
    return [[pairs[i] for i in part] for part in np.split(order, np.cumsum(sizes))[:-1]]
