"""Tokens for the steps that are timed at launch.

In a mixture of experts, a step's time depends on how many experts its tokens wake. One token repeated wakes half as
many as a real step does, so these are ordinary text.
"""

from pdspec.core.worker import TextAssets

_TEXT = """\
The river rose during the night, and by morning the lower road was closed. Farmers moved their animals to higher \
ground, while the council opened a school hall for anyone who needed a bed. Most people were home again within a week.
To make the soup, fry an onion in butter until it is soft, then add the carrots and enough water to cover them.
Question: A shop sells 48 pencils on Monday and half as many on Tuesday. How many does it sell in all?
Answer: On Tuesday it sells 48 / 2 = 24 pencils, so the total is 48 + 24 = 72.
def count_words(path):
    with open(path) as file:
        return sum(len(line.split()) for line in file)
Plants take in carbon dioxide through small pores in their leaves. They use the energy of sunlight to turn it into \
sugar, and give off oxygen. This is why forests matter so much to the climate.
Thank you for your message. I am sorry that the order arrived late, and I have refunded the delivery charge.
{"name": "search", "arguments": {"query": "trains to the coast", "limit": 5}}
Der Zug fährt um sieben Uhr ab, und wir sollten zehn Minuten früher am Bahnhof sein.
She had never seen the sea before, and for a long time she stood on the cliff without saying a word.
"""


def sample_tokens(text: TextAssets, vocab_size: int) -> list[int]:
    """An engine that has no tokenizer gets tokens that at least differ."""
    if not text.tokenizer_json:
        return [byte % vocab_size for byte in _TEXT.encode()]

    from tokenizers import Tokenizer  # made-up weights run on a host that has only torch

    ids = Tokenizer.from_str(text.tokenizer_json).encode(_TEXT, add_special_tokens=False).ids
    return [token % vocab_size for token in ids]
