#!/usr/bin/env python3
"""Prints some thousands of prompts as JSON Lines, to try the training on.

They are model-written, and made from a few patterns, so a drafter does better on them than on others. For
real use, take prompts like your users'.
"""

import json
import random
from collections.abc import Iterator


def items(text: str) -> list[str]:
    return [" ".join(item.split()) for item in text.split(";")]


TOPICS = items("""
photosynthesis; black holes; the water cycle; plate tectonics; evolution; the immune system; electricity;
magnetism; climate change; solar power; nuclear energy; the human heart; sleep; memory; DNA; antibiotics;
earthquakes; rainbows; ocean tides; the Moon; coral reefs; honey bees; bird migration; dinosaurs;
the Amazon rainforest; deserts; gravity; the French Revolution; ancient Egypt; the Silk Road;
the printing press; the Industrial Revolution; the Cold War; the Renaissance; the Vikings; democracy;
human rights; the United Nations; free trade; taxes; the stock market; compound interest; supply and demand;
insurance; credit cards; marketing; remote teams; leadership; public transport; machine learning;
the internet; encryption; databases; cloud computing; operating systems; video games; social media;
smartphones; electric cars; robots; jazz; classical music; photography; impressionism; Shakespeare; poetry;
film editing; architecture; chess; football; yoga; swimming; nutrition; meditation; stress; friendship;
stoicism; ethics; Buddhism; probability; prime numbers; calculus; geometry; statistics; grammar; translation;
coffee; baking bread; gardening; recycling; urban planning; farming; space travel; weather forecasts;
libraries; journalism; online privacy; volunteering
""")
ABOUT_TOPICS = items("""
Tell me about {}.; Explain {} in simple terms.; Why should people care about {}?; List five facts about {}.;
What is the history of {}?; What do people often get wrong about {}?; Write a short essay on {}.;
Write three quiz questions about {}, with answers.; I am giving a talk on {} tomorrow. What should I cover?;
Summarise the main ideas of {} for a student.; Write a poem about {}.;
What might change about {} in the future?
""")
GOALS = items("""
learn Spanish; save money; sleep better; prepare for an interview; write a CV; train a puppy; grow tomatoes;
paint a room; fix a flat tyre; plan a wedding; study for exams; make new friends; start a small business;
buy a used car; eat healthily; play the guitar; speak in public; stop procrastinating; pack for a long trip;
make pancakes; cook a curry; clean an oven; choose a laptop; ask for a raise; move to a new city;
write a novel; start a podcast; take better notes; lift weights; plan a week in Japan;
spend a weekend in Paris; go camping; help a child with reading; apologise to a friend; make soup
""")
ABOUT_GOALS = items("""
How do I {}?; I want to {}. Where should I start?; Give me a step-by-step plan to {}.;
What mistakes should I avoid when I {}?; Any tips to help me {}?;
What is the best way to {} on a small budget?
""")
CHARACTERS = items("""
a lost cat; an old sailor; a shy robot; two sisters; a young wizard; a tired detective; a baker;
an astronaut; a dragon; a time traveller; a farmer; a clever fox; a ghost; a musician; a new teacher; a king
""")
EVENTS = items(
    "finds a map; wins a race; gets a strange letter; is caught in a storm; learns a secret; goes home"
)
READERS = items(
    "my manager; a customer; my professor; a neighbour; my team; a hotel; an old friend; a supplier"
)
PURPOSES = items("""
to say thank you; to move a meeting; to ask for help; to apologise for a delay; to complain about a bill;
to invite them to a party; to ask for feedback
""")
TASKS = items("""
reverse a string; find the largest number in a list; compute a factorial; print the Fibonacci numbers;
count vowels; check for a palindrome; remove duplicates from a list; sort by bubble sort; sort by quicksort;
sum the digits of a number; find the greatest common divisor; convert Celsius to Fahrenheit;
flatten a nested list; read a CSV file; parse JSON; validate an email address; generate a random password;
transpose a matrix; find the median; check for anagrams; traverse a binary tree;
search a graph breadth first; implement a queue; implement an LRU cache; play FizzBuzz; download a web page;
list the files in a folder; format a date; compute an average; check for a leap year; capitalise each word;
find the longest word; check that brackets are balanced; convert a number to binary; group items by a key;
retry a failed request; rotate an array; find two numbers with a given sum; write to a log file;
model a bank account; manage a to-do list; compute the area of a circle; shuffle a deck of cards;
split a string
""")
LANGUAGES = items("Python; Python; Python; JavaScript; Java; C; C++; Go; Rust; TypeScript")
ABOUT_TASKS = items("""
Write a {1} function to {0}.; How do I {0} in {1}?; Show me {1} code to {0}, and explain it.;
Write a short {1} program to {0}, with an example.
""")
QUERIES = items("""
count the orders of each customer; find duplicate emails; list employees who earn more than the average;
join products to their categories; delete old sessions; total the sales by month; create a table of books
""")
SENTENCES = items("""
Our team finishes the report on Friday, and the client reviews it next week.;
The museum opens at nine and has a new exhibition of old maps.;
Many people think that exercise is boring, but a short walk can help a lot.;
The server crashed twice last night because the disk was full.;
She plants roses every spring and gives most of them to her neighbours.;
Prices went up again this year, so families are spending less on holidays.;
i dont think we should of bought the bigger house, its to expensive.;
The new bridge connects two villages that were an hour apart by road.;
Students who sleep well tend to remember more of what they study.;
The restaurant was noisy and the soup was cold, but the staff were kind.;
Heavy rain is expected on the coast, and some trains may be cancelled.;
He opened the door slowly and saw that the room was empty.;
The app lets you track your spending and set a monthly budget.;
Scientists have found a new kind of frog in the mountains of Peru.
""")
CHANGES = items("""
Make this more formal; Make this sound friendly; Correct the grammar; Put this in the future tense;
Summarise this; Rewrite this in simpler words; Expand this into a paragraph; Turn this into bullet points;
Give this a headline
""")
SNIPPETS = [
    "def total(items):\n    result = 0\n    for item in items:\n        result += item.price\n"
    "    return result",
    "def find(names, wanted):\n    for i in range(len(names)):\n        if names[i] == wanted:\n"
    "            return i",
    "class Counter:\n    def __init__(self):\n        self.count = 0\n\n    def add(self):\n"
    "        self.count += 1",
    "function greet(user) {\n  var text = 'Hello, ' + user.name;\n  console.log(text);\n}",
    "def load(path):\n    file = open(path)\n    lines = file.readlines()\n"
    "    return [line.strip() for line in lines]",
    "int square_sum(int n) {\n  int s = 0;\n  for (int i = 0; i < n; i++) s += i * i;\n  return s;\n}",
]
CODE_CHANGES = items("""
Add comments to this code; Add error handling to this code; Use clearer names in this code;
Write tests for this code; Explain what this code does; Make this code shorter; Find any bugs in this code;
Add logging to this code
""")
SUMS = items("""
A shop sells pens at ${} each. How much do {} pens cost?; What is {} times {}? Show your working.;
A train travels at {} km an hour for {} hours. How far does it go?; Solve for x: {}x + {} = 100.;
A garden is {} metres long and {} metres wide. What are its area and perimeter?; What is {} percent of {}0?
""")


def prompts(choices: random.Random) -> Iterator[tuple[str, str]]:
    for patterns, subjects in [(ABOUT_TOPICS, TOPICS), (ABOUT_GOALS, GOALS)]:
        yield from (("chat", pattern.format(subject)) for pattern in patterns for subject in subjects)
    yield from (("chat", f"Write a story about {who} who {what}.") for who in CHARACTERS for what in EVENTS)
    yield from (("chat", f"Write an email to {who} {why}.") for who in READERS for why in PURPOSES)
    for task in TASKS:
        yield from (("code", choices.choice(ABOUT_TASKS).format(task, language)) for language in LANGUAGES)
    yield from (("code", f"Write a SQL query to {query}.") for query in QUERIES)
    yield from (("edit", f"{change}.\n\n{text}") for change in CHANGES for text in SENTENCES)
    yield from (("edit", f"{change}.\n\n```\n{code}\n```") for change in CODE_CHANGES for code in SNIPPETS)
    for pattern in SUMS * 15:
        yield "maths", pattern.format(choices.randint(2, 60), choices.randint(2, 40))


def main() -> None:
    choices = random.Random(0)
    distinct = list(dict.fromkeys(prompts(choices)))
    for kind, prompt in choices.sample(distinct, len(distinct)):
        print(json.dumps({"kind": kind, "prompt": prompt}))


if __name__ == "__main__":
    main()
