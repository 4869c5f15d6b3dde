"""A model's identity: equal for two workers, of any releases, exactly when they compute the same.

A record lists the fields that count, by name. A field at its default is left out, so a new field changes the identity
only of the models that use it. So never rename a listed field, or change its default, without raising VERSION.
"""

import dataclasses
import hashlib
import json
from typing import Any, ClassVar, Protocol

VERSION = 1
# Raise it with any change to the bits of a page, as in a kernel's order of sums. Stored pages then become misses.
NUMERICS_VERSION = 1


class Identified(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]
    IDENTITY: ClassVar[tuple[str, ...]]


def identify(*values: Identified | str) -> str:
    text = json.dumps(values, default=_listed_fields, sort_keys=True)
    return f"v{VERSION}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _listed_fields(record: Identified) -> dict[str, Any]:
    defaults = {field.name: field.default for field in dataclasses.fields(record)}
    values = {name: getattr(record, name) for name in record.IDENTITY}
    return {name: value for name, value in values.items() if value != defaults[name]}
