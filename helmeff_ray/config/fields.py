"""Building blocks of the config schema."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

MAX_AXIS_VALUES = 1024

T = TypeVar("T")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )


def _as_list(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    if not 1 <= len(values) <= MAX_AXIS_VALUES:
        raise ValueError(f"needs 1 to {MAX_AXIS_VALUES:,} values, and has {len(values):,}")
    return values


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


# One value or a list of them.
Axis = Annotated[tuple[T, ...], BeforeValidator(_as_list), AfterValidator(_distinct)]
Count = Annotated[int, Field(strict=True, ge=1, le=4096)]
Tokens = Annotated[int, Field(strict=True, ge=1, le=10_000_000)]
Positive = Annotated[float, Field(strict=True, gt=0)]


def merged(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """Merges two trees key by key, at any depth. A value in `theirs` wins."""
    return ours | {
        key: merged(ours[key], value) if isinstance(ours.get(key), dict) and isinstance(value, dict) else value
        for key, value in theirs.items()
    }
