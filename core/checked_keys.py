"""Reading a JSON object into a dataclass, without pydantic, which the engine does not import."""

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Annotated, Any, TypeVar, get_args

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Rule:
    wanted: str
    holds: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and -1e30 < value < 1e30 and not math.isnan(value)


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 0


def _list_of(holds: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is list and all(map(holds, value))


Size = Annotated[int, Rule("a whole number above 0", lambda x: type(x) is int and 0 < x < 1 << 31)]
Count = Annotated[int, Rule("from 0 to 4096", lambda x: type(x) is int and 0 <= x <= 4096)]
Number = Annotated[float, Rule("a number of 0 or more", lambda x: _is_number(x) and x >= 0)]
Positive = Annotated[float, Rule("a number above 0", _is_positive)]
Switch = Annotated[bool, Rule("true or false", lambda x: x in (True, False))]
Name = Annotated[str, Rule("a string", lambda x: type(x) is str)]
Names = Annotated[tuple[str, ...], Rule("a list of strings", _list_of(lambda x: type(x) is str))]
Indices = Annotated[tuple[int, ...], Rule("a list of integers", _list_of(lambda x: type(x) is int))]
Factors = Annotated[tuple[float, ...], Rule("a list of numbers above 0", _list_of(_is_positive))]


def checked(kind: type[T], given: Mapping[str, Any]) -> T:
    """Each field has one of the types above, or that or None. A ValueError names the key."""
    values = {}
    for field in fields(kind):  # type: ignore[arg-type]
        if field.name not in given and field.default is not MISSING:
            continue
        value, (first, second) = given.get(field.name), get_args(field.type)
        is_optional = second is type(None)
        rule = get_args(first)[1] if is_optional else second
        if not (rule.holds(value) or (is_optional and value is None)):
            raise ValueError(f"{field.name} must be {rule.wanted}, and is {value!r:.40}")
        values[field.name] = tuple(value) if type(value) is list else value
    return kind(**values)
