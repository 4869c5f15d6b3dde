"""The task that every client is given: call a tool, read its result, and give a typed answer."""

from typing import Literal

import pydantic

MODEL = "smol"
KEY = "a-key"
QUESTION = "What is the weather in Paris?"
RESULT = "It is sunny in Paris."
TOO_LONG = "word " * 3000

# pydantic-ai removes the temperature for an Anthropic model that it does not know, and min_p has the same effect.
GREEDY = {"temperature": 0, "min_p": 1}
# The model is too small to choose well, so biases steer it. These are its tokens for "Paris" and "sun".
_RIGHT_VALUES = {"38634": 10, "13312": 10}
# Without its token for "<" it cannot open a call, and so must answer.
NO_CALL = GREEDY | {"logit_bias": _RIGHT_VALUES | {"44": -100}}
# With its token for "get" favoured, it calls get_weather wherever it can.
CALL_FIRST = GREEDY | {"logit_bias": _RIGHT_VALUES | {"726": 100}}


class Weather(pydantic.BaseModel, extra="forbid"):
    """The weather in a city."""

    city: Literal["Paris", "Rome"]
    sky: Literal["rainy", "sunny"]


class Place(pydantic.BaseModel, extra="forbid"):
    """Gets the weather in a city."""

    city: Literal["Paris", "Rome"]


ANSWER = Weather(city="Paris", sky="sunny")


def weather_tool():
    """The function, and the list of the cities that it has been called for."""
    cities = []

    def get_weather(city: Literal["Paris", "Rome"]) -> str:
        """Gets the weather in a city."""
        cities.append(city)
        return RESULT

    return get_weather, cities
