"""What an option and a group of options are."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform, overload

from mnnconv.errors import UsageError, suggestion

Given = TypeVar("Given")
Parsed = TypeVar("Parsed")


class Option(Generic[Given, Parsed]):
    """An attribute of `Options`. Python passes it as a `Given`, and the code reads it as a `Parsed`.

    `flags` are its spellings on the command line, separated by spaces, or the placeholder of a positional argument.
    `aliases` work too, but the help does not list them. `section` overrides the heading of its group in the help.
    """

    #: What stands for the value in the help.
    metavar = "VALUE"
    #: Whether the flag may be given more than once, and `combine` joins the values.
    repeats = False
    #: What a shell offers for the value: these words, or files.
    offers: Sequence[str] = ()
    names_files = False
    default: Any = None

    def __init__(
        self,
        flags: str,
        help: str = "",
        *,
        default: Any = None,
        aliases: str = "",
        metavar: str = "",
        section: str = "",
        required: bool = False,
        offers: Sequence[str] = (),
    ) -> None:
        self.flags, self.aliases = tuple(flags.split()), tuple(aliases.split())
        self.help, self.section, self.required = help, section, required
        self.metavar, self.offers = metavar or self.metavar, offers or self.offers
        self.default = self.default if default is None else default
        self.key = ""
        self._original = self

    def parse(self, text: str) -> Any:
        """The value of a word on the command line."""
        raise NotImplementedError

    def read(self, value: Any) -> Any:
        """The value of a TOML entry or a Python argument."""
        raise NotImplementedError

    def combine(self, values: Sequence[Any]) -> Any:
        raise NotImplementedError

    def relative_to(self, value: Any, folder: Path) -> Any:
        """`value` with its paths taken to start from `folder`."""
        return value

    def files_read(self, value: Any) -> Sequence[Path]:
        return ()

    def synonym(self) -> Self:
        """A second keyword for this option, in Python only."""
        return copy.copy(self)

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = name if self._original is self else self._original.key

    @overload
    def __get__(self, options: None, owner: type) -> Self: ...
    @overload
    def __get__(self, options: Options, owner: type) -> Parsed: ...
    def __get__(self, options: Options | None, owner: type) -> Self | Parsed:
        return self if options is None else options.stated.get(self.key, self.default)

    def __set__(self, options: Options, value: Given) -> None:
        """Type checkers take the type of the keyword from here."""
        raise AttributeError(f"the option {self.key} is read-only")


@dataclass_transform(kw_only_default=True)
class Options:
    """A group of options with their values. Groups are joined by inheritance.

    `stated` holds the values that the user gave, by key. Any other option reads as its default.
    """

    #: Every option of the group by its key, the group's own first.
    declared: ClassVar[Mapping[str, Option]] = {}
    #: The same with the synonyms.
    keywords: ClassVar[Mapping[str, Option]] = {}

    def __init_subclass__(cls, *, section: str = "") -> None:
        for option in vars(cls).values():
            if isinstance(option, Option):
                option.section = option.section or section
        names = [name for group in cls.__mro__ for name, value in vars(group).items() if isinstance(value, Option)]
        cls.keywords = {name: getattr(cls, name) for name in names}
        cls.declared = {name: option for name, option in cls.keywords.items() if option.key == name}

    def __init__(self, **keywords: Any) -> None:
        """From Python, where None leaves an option unstated."""
        self.stated: dict[str, Any] = {}
        self._from_flags = False
        for keyword, value in keywords.items():
            if keyword not in self.keywords:
                raise TypeError(f"unexpected keyword argument {keyword!r}{suggestion(keyword, self.keywords)}")
            if value is None:
                continue
            key = self.keywords[keyword].key
            if key != keyword and keywords.get(key) is not None:
                raise UsageError(f"{keyword} is another name for {key}; give only one")
            self.stated[key] = _read(self.keywords[keyword], keyword, value)

    @classmethod
    def of(cls, stated: Mapping[str, Any], *, from_flags: bool = False) -> Self:
        """From values that are parsed already."""
        options = cls()
        options.stated, options._from_flags = dict(stated), from_flags
        return options

    @classmethod
    def read_table(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        """The parsed values of a TOML table."""
        for key in table:
            if key not in cls.declared:
                raise UsageError(f"unknown key {key!r}{suggestion(str(key), cls.declared)}")
        return {key: _read(cls.declared[key], key, value) for key, value in table.items() if value is not None}

    def relative_to(self, folder: Path) -> Self:
        """The same options, with their paths taken to start from `folder`."""
        return self.of({key: self.declared[key].relative_to(value, folder) for key, value in self.stated.items()})

    def spelling(self, key: str) -> str:
        """An option's name for a message: its flag on the command line, and otherwise its key."""
        flags = self.declared[key].flags
        if not self._from_flags or not flags:
            return key
        return next((flag for flag in flags if flag.startswith("--")), flags[0])

    def changed(self, *keys: str) -> list[str]:
        """The spellings of those among `keys` that were given another value than their default."""
        return [self.spelling(key) for key in keys if getattr(self, key) != self.declared[key].default]

    def files_read(self) -> list[Path]:
        """Each file or folder that an option names to be read."""
        return [path for key, value in self.stated.items() for path in self.declared[key].files_read(value)]


def _read(option: Option, name: str, value: Any) -> Any:
    try:
        return option.read(value)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
