"""How a model sets its thought apart from its answer. The chat template says which way it has.

gpt-oss has none of these, as its thought is one message among others. See `channels.py`.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ThoughtFormat:
    opener: str
    closer: str
    template_sign: str
    lead: str = ""  # what the model writes first, before its thought or its answer
    answer_opener: str = ""
    answer_closer: str = ""


THINK = ThoughtFormat("<think>", "</think>", template_sign="<think>")
GLM = ThoughtFormat("<think>", "</think>", template_sign="<arg_key>", lead="\n")
GRANITE_3_2 = ThoughtFormat("Here is my thought process:", "Here is my response:", template_sign="Here is my response:")
GRANITE_3_3 = ThoughtFormat(
    "<think>",
    "</think>",
    template_sign="<response></response>",
    answer_opener="<response>",
    answer_closer="</response>",
)


def choose_thought_format(template: str) -> ThoughtFormat:
    for thought_format in (GLM, GRANITE_3_2, GRANITE_3_3):
        if thought_format.template_sign in template:
            return thought_format
    return THINK
