"""What makes one dataclass field a keyword argument, a command-line flag and a line of help."""

import difflib
import inspect
import math
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import Field, field, fields
from numbers import Integral, Real
from typing import Any, TypeVar, get_args

from fgvc_fast.errors import InputError

Function = TypeVar("Function", bound=Callable)


def option(default: Any, about: str, *, choices: tuple = (), least: float = -math.inf, most: float = math.inf) -> Any:
    """A dataclass field that carries its own help text and limits."""
    return field(default=default, metadata={"about": about, "choices": choices, "least": least, "most": most})


def value_type(spec: Field) -> Any:
    """The type of an option when it is not None."""
    return (get_args(spec.type) or (spec.type,))[0]


def flag(name: str) -> str:
    """The command-line spelling of a keyword."""
    return "--" + name.replace("_", "-")


def check_values(options: Any) -> None:
    """Refuse a value outside its field's choices or limits, and turn NumPy's numbers into Python's."""
    for spec in fields(options):
        value, kind = getattr(options, spec.name), value_type(spec)
        choices, least, most = (spec.metadata[key] for key in ("choices", "least", "most"))
        if value is None and spec.default is None:
            continue
        if choices and value not in choices:
            raise InputError(f"{flag(spec.name)} is {value!r}. Set it to one of: {', '.join(choices)}.")
        if kind in (int, float):
            if not isinstance(value, Integral if kind is int else Real) or not least <= kind(value) <= most:
                limits = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
                raise InputError(
                    f"{flag(spec.name)} is {value!r}. Set it to a {'whole ' * (kind is int)}number {limits}."
                )
            object.__setattr__(options, spec.name, kind(value))


def sort_options(given: Mapping[str, Any], *groups: type) -> list[dict[str, Any]]:
    """Deal keyword arguments out to the dataclasses that define them, and refuse any that none defines."""
    names = [[spec.name for spec in fields(group)] for group in groups]
    known = [name for group in names for name in group]
    for name in given.keys() - known:
        near = difflib.get_close_matches(name, known, 1)
        raise InputError(
            f"{name!r} is not an option here. "
            + (f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known)}.")
        )
    return [{name: given[name] for name in group if name in given} for group in names]


def takes(*groups: type) -> Callable[[Function], Function]:
    """Spell out a function's `**options` as the fields of `groups`, in its signature and at the end of its Args."""

    def spell_out(function: Function) -> Function:
        signature = inspect.signature(function)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        specs = [spec for group in groups for spec in fields(group) if spec.name not in signature.parameters]
        added = [
            inspect.Parameter(spec.name, inspect.Parameter.KEYWORD_ONLY, default=spec.default, annotation=spec.type)
            for spec in specs
        ]
        function.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        before, heading, example = inspect.cleandoc(function.__doc__ or "").partition("\n\nExample:")
        lines = (textwrap.fill(f"{spec.name}: {about(spec)}", 116, subsequent_indent="    ") for spec in specs)
        function.__doc__ = before + "\n" + textwrap.indent("\n".join(lines), "    ") + heading + example
        return function

    return spell_out


def about(spec: Field) -> str:
    """An option's help text, with its choices."""
    choices = ", ".join(spec.metadata["choices"])
    return spec.metadata["about"] + (f" ({choices})" if choices else "")
