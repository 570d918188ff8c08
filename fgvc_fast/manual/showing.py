"""The reference as Markdown, made from the live code: functions, options and commands."""

import argparse
import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import Field, fields, is_dataclass

from IPython.display import Markdown
from nbdev import showdoc

from fgvc_fast import cli, options
from fgvc_fast.options.fields import about
from fgvc_fast.recipes import Recipe

(COMMANDS,) = (
    action.choices for action in cli.build_parser()._actions if isinstance(action, argparse._SubParsersAction)
)
_TITLES = {section.title for parser in COMMANDS.values() for section in parser._action_groups}
# The dataclasses of options that commands share, by the title of their section in `--help`.
GROUPS = {
    title: group
    for group in (Recipe, *vars(options).values())
    if isinstance(group, type) and is_dataclass(group) and (title := (group.__doc__ or "").split(".")[0]) in _TITLES
}


def _shared(group: type, taken: Collection[str]) -> str:
    """A group's name, and those of its options that are not `taken`."""
    lacking = [f"`{spec.name}`" for spec in fields(group) if spec.name not in taken]
    return f"`{group.__name__}`" + (f" (except {' and '.join(lacking)})" if lacking else "")


def _arguments(text: str) -> str:
    """The Args of a docstring as a list, in which the options of a group are only named."""
    listed, shared = dict(re.findall(r"(?m)^(\S[^:\n]*):(.*(?:\n .*)*)", text)), []
    for group in sorted(GROUPS.values(), key=lambda group: -len(fields(group))):
        same = [spec.name for spec in fields(group) if listed.get(spec.name, "").split() == about(spec).split()]
        if 2 * len(same) > len(fields(group)):
            shared.append(_shared(group, listed))
            listed = {name: meaning for name, meaning in listed.items() if name not in same}
    lines = [f"- `{name}`:{meaning}" for name, meaning in listed.items()]
    return "\n".join(lines + ([f"- the options of {', '.join(shared)}"] if shared else []))


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    return f"**Args**\n\n{_arguments(body)}" if title == "Args" else f"**Example**\n\n```python\n{body}\n```"


def show_doc(thing: Callable) -> Markdown:
    """nbdev's `show_doc`, with short names for the types, the docstring's Args as a list and its Example as code."""
    shown = showdoc.show_doc(thing)
    shown.docs = re.sub(r"(?m)^(Args|Example):((?:\n+ .*)+)", _section, inspect.getdoc(thing) or "")
    signature, end, rest = shown._repr_markdown_().partition("\n```\n")
    modules, keywords = r"(?<![\w.])(?:[a-z_]+\.)+(?=[A-Z])", r"(?<=\*\*options):.*"
    return Markdown(re.sub(f"{modules}|{keywords}", "", signature) + end + rest)


def show_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Markdown:
    """A Markdown table."""
    lines = [header, [":--"] * len(header), *rows]
    return Markdown("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines))


def show_options(group: type) -> Markdown:
    """The options that a dataclass defines, from the same text as `--help`."""

    def row(spec: Field) -> tuple[str, str, str]:
        name, choices = options.flag(spec.name), ", ".join(f"`{choice}`" for choice in spec.metadata["choices"])
        spelled = f"`{name}`, `--no-{name[2:]}`" if options.value_type(spec) is bool else f"`{name}`"
        default = "" if spec.default is None else f"`{spec.default}`"
        return spelled, default, spec.metadata["about"] + (f" ({choices})" if choices else "")

    return show_table([group.__name__, "Default", "Meaning"], map(row, fields(group)))


def show_command(name: str) -> Markdown:
    """A command, its own arguments, and the groups of options that it shares with others."""
    parser = COMMANDS[name]
    lines, shared = [f"---\n\n### fgvc {name}\n\n*{parser.description}*\n"], []
    for section in parser._action_groups:
        if section.title in GROUPS:
            shared.append(_shared(GROUPS[section.title], [action.dest for action in section._group_actions]))
            continue
        for action in section._group_actions:
            if action.dest != "help":
                lines.append(f"- `{' '.join([*action.option_strings, action.metavar or '']).strip()}`: {action.help}")
    if shared:
        lines.append(f"- the options of {', '.join(shared)}")
    return Markdown("\n".join(lines))


def show_source(thing: Callable) -> Markdown:
    """A short class or function in full."""
    return Markdown(f"```python\n{inspect.getsource(thing)}```")
