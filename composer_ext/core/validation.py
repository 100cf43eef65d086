"""Settings as pydantic models, with every mistake reported at once under its YAML path."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from composer_ext.errors import ComposerExtError, did_you_mean

# A dotted key, relative to the section, and what is wrong with it.
Problem = tuple[str, str]
S = TypeVar("S", bound=BaseModel)


class Section(BaseModel):
    """A mapping in the YAML. Unknown keys are errors, and a key with nothing under it is an empty section."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, protected_namespaces=(), defer_build=True
    )

    def conflicts(self) -> Iterator[Problem]:
        """Options that are each valid but cannot go together."""
        yield from ()

    @classmethod
    def key_paths(cls, given: Mapping[str, Any]) -> list[str]:
        """What an unknown key may have meant: the section's own keys, and those one level down."""
        inner = {name: type(it.default) for name, it in cls.model_fields.items() if isinstance(it.default, Section)}
        return [*cls.model_fields, *(f"{name}.{key}" for name, it in inner.items() for key in it.model_fields)]

    @model_validator(mode="wrap")
    @classmethod
    def _report_everything(cls, given: Any, build: Callable[[Any], Self]) -> Self:
        given = {} if given is None else given
        if not isinstance(given, Mapping):
            return build(given)
        try:
            section = build(given)
        except ValidationError as error:
            problems = problems_in(error, cls.key_paths(given))
            # Conflicts among the other keys belong in the same report, up to the first that depends on a wrong one.
            with suppress(AttributeError):
                for conflict in _valid_part(cls, given, [key for key, _ in problems]).conflicts():
                    problems.append(conflict)
            raise validation_error(list(dict.fromkeys(problems))) from None
        if problems := list(section.conflicts()):
            raise validation_error(problems)
        return section


def _valid_part(schema: type[Section], given: Mapping[str, Any], wrong: Sequence[str]) -> Section:
    """The section less its wrong keys: reading one of those raises AttributeError."""
    part = schema.model_construct()
    for name in schema.model_fields.keys() & given.keys():
        field, value = schema.model_fields[name], given[name]
        wrong_inside = [key.removeprefix(f"{name}.") for key in wrong if key.startswith(f"{name}.")]
        part.__dict__.pop(name, None)
        part.model_fields_set.add(name)
        if wrong_inside and isinstance(field.default, Section) and isinstance(value, Mapping):
            part.__dict__[name] = _valid_part(type(field.default), value, wrong_inside)
        elif name not in wrong and not wrong_inside:
            with suppress(ValidationError):
                part.__dict__[name] = TypeAdapter(field.rebuild_annotation()).validate_python(value)
    return part


def under(key: str, problems: Iterable[Problem]) -> list[Problem]:
    """The problems of a section, as its parent names them."""
    return [(".".join(filter(None, (key, inner))), text) for inner, text in problems]


def validation_error(problems: Sequence[Problem]) -> ValidationError:
    """What a validator raises to report several problems, each under its own key."""
    details = [
        InitErrorDetails(
            type=PydanticCustomError("setting", "{text}", {"text": text}), loc=(key,) if key else (), input=None
        )
        for key, text in problems
    ]
    return ValidationError.from_exception_data("settings", details)


def checked_by(parse: Callable[[Any], Any]) -> BeforeValidator:
    """A field validator from a parser that raises ComposerExtError."""

    def check(value: Any) -> Any:
        try:
            return parse(value)
        except ComposerExtError as error:
            raise ValueError(f"{error.problem} {error.cause} {error.fix}") from None

    return BeforeValidator(check)


def any_case(*names: str) -> BeforeValidator:
    """A field validator that takes one of `names`, in any case."""
    return BeforeValidator(lambda value: one_of(value, names))


def one_of(value: Any, names: Collection[str]) -> str:
    """The name that `value` is, in any case."""
    for name in names:
        if str(value).strip().lower() == name.lower():
            return name
    raise ValueError(f"`{value}` is not valid here. {did_you_mean(value, names)}")


def validate(schema: type[S], given: Any, path: str = "") -> S:
    """Build `schema` from plain data that sits at `path` in the YAML."""
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        raise settings_error(under(path, problems_in(error))) from None


class SettingsError(ComposerExtError):
    problems: Sequence[Problem]


def settings_error(problems: Sequence[Problem]) -> SettingsError:
    one = len(problems) == 1
    error = SettingsError(
        "A setting is wrong." if one else f"{len(problems)} settings are wrong.",
        "".join(f"\n{key}: {text}" for key, text in problems),
        f"Correct {'it' if one else 'them'}. docs/options.md lists every option.",
        id="settings",
    )
    error.problems = problems
    return error


def problems_in(error: ValidationError, key_paths: Sequence[str] = ()) -> list[Problem]:
    problems = []
    for item in error.errors():
        location = item["loc"]
        match item["type"]:
            case "setting":
                text = item["msg"]
            case "value_error":
                text = str(item["ctx"]["error"])
            case "extra_forbidden":
                misplaced = [path for path in key_paths if path.endswith(f".{location[-1]}")]
                valid = [path for path in key_paths if "." not in path]
                advice = f"Did you mean `{misplaced[0]}`?" if misplaced else did_you_mean(location[-1], valid)
                text = f"Unknown key. {advice}"
            case "missing":
                text = "This key is required."
            case "model_type":
                text = f"Expected a mapping of keys, got {item['input']!r}."
            case _:
                text = f"{item['msg']}, got {item['input']!r}."
        problems.append((".".join(map(str, location)), text))
    return problems
