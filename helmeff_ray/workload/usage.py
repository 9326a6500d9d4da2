"""Token counts as providers and gateways log them become whole prompts and whole outputs.

Logs differ in whether cached and reasoning tokens are inside the main counts or come on top of them:

- OpenAI and LiteLLM: both are inside.
- Anthropic: cache reads and writes come on top of `input_tokens`, and thinking is inside `output_tokens`.
- Gemini: cached tokens are inside; thoughts and tool results come on top.
- TraceLab: `prefix_len` comes on top of `input_len`.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from helmeff_ray.arguments import column_flag
from helmeff_ray.errors import InputError
from helmeff_ray.workload.tables.columns import OUTPUT_TOKENS, PROMPT_TOKENS, Column, ending_in, named, plain
from helmeff_ray.workload.tables.reader import Mask, RequestTable
from helmeff_ray.workload.workload import Workload

Counts = NDArray[np.int64]
# For each row: 1 where a part comes on top of its main count, 0 where it is inside, and NaN where that is not known.
Verdicts = NDArray[np.float64]

_CACHED_INSIDE = (
    "cached_tokens", "input_cached_tokens", "cached_input_tokens", "cached_prompt_tokens", "num_cached_tokens",
    "cached_content_token_count", "total_cached_tokens", "prompt_cache_hit_tokens", "input_token_details.cache_read",
)  # fmt: skip
_CACHE_READ = ("cache_read_input_tokens", "cache_read_tokens", "cache_read")
_WRITTEN_INSIDE = (
    "input_cache_write_tokens", "prompt_tokens_details.cache_write_tokens", "input_tokens_details.cache_write_tokens",
    "prompt_tokens_details.cache_creation_tokens", "input_token_details.cache_creation",
)  # fmt: skip
_CACHE_WRITE = (
    "cache_creation_input_tokens", "cache_creation_tokens", "cache_write_input_tokens", "cache_write_tokens",
    "cache_write",
)  # fmt: skip
_REASONING_INSIDE = ("reasoning_tokens", "thinking_tokens", "reasoning_output_tokens", "output_token_details.reasoning")
_REASONING_ON_TOP = ("thoughts_token_count", "total_thought_tokens")
# Used only where none of the usual headings is there.
_LAST_RESORTS = {
    "prompt_tokens": ("total_input_tokens", "total_prompt_tokens", "input_tokens_total", "sum_input_tokens"),
    "output_tokens": ("total_output_tokens", "total_completion_tokens", "output_tokens_total", "sum_output_tokens"),
}
_TOKEN_HEADING = re.compile(r"tokens|toks$|tokencount$|len$|length$")
# Limits and prices; what a cache did not hold; and the breakdowns of a count that is read whole.
_NOT_A_PART = re.compile(r"max|budget|limit|cost|price|usd|uncach|miss|kv|detail|(?<!con)text|audio|image|\d")
# Claude Code repeats a subagent's usage here, and LiteLLM breaks a day down here.
_REPEATS_USAGE = re.compile(r"toolUseResult\.|breakdown\.")
_WORDS_FOR_A_SUM = re.compile(r"(?<![a-z])(total|sum)(?![a-z])", re.IGNORECASE)


def _ending(headings: Sequence[str], names: Sequence[str]) -> list[int]:
    found = dict.fromkeys(named(headings, names) + ending_in(headings, names))
    return [index for index in found if not _REPEATS_USAGE.match(headings[index])]


def _main_count(column: Column) -> Column:
    """A log may mix providers, so every heading of this meaning is read."""

    def find(headings: Sequence[str]) -> list[int]:
        names = (column.name, *column.aliases)
        own, parts = named(headings, names), _ending(headings, (*_CACHE_READ, *_CACHE_WRITE))
        nested = [index for index in _ending(headings, names) if index not in own and index not in parts]
        found = own + [index for index in nested if not own or "usage" in headings[index].lower()]
        return found or _ending(headings, _LAST_RESORTS[column.name])

    # A row may lack both lengths, or have 0 for both, but that makes it idle.
    return replace(column, least=0, may_be_blank=True, find=find)


def _part(name: str, headings_of_it: Sequence[str], pattern: str | None = None) -> Column:
    """A heading that merely matches `pattern` is read too, so that its tokens are never dropped unseen."""

    def looks_like_it(heading: str) -> bool:
        text = plain(heading)
        is_count = "." not in heading and _TOKEN_HEADING.search(text) and not _NOT_A_PART.search(text)
        return bool(pattern and is_count and re.search(pattern, text))

    def find(headings: Sequence[str]) -> list[int]:
        return _ending(headings, headings_of_it) or [index for index, one in enumerate(headings) if looks_like_it(one)]

    return Column(name, int, find=find)


MAIN_COLUMNS = (_main_count(PROMPT_TOKENS), _main_count(OUTPUT_TOKENS))
_PARTS = (
    _part("cached_tokens", (*_CACHED_INSIDE, *_CACHE_READ), "^(?!.*(writ|creat)).*cach"),
    _part("cache_write_tokens", (*_WRITTEN_INSIDE, *_CACHE_WRITE), "cach.*(writ|creat)"),
    _part("prefix_tokens", ("prefix_tokens", "prefix_len", "prefix_length"), "^(?!.*cach).*prefix"),
    _part("tool_result_tokens", ("tool_use_prompt_token_count", "total_tool_use_tokens")),
    _part("reasoning_tokens", (*_REASONING_INSIDE, *_REASONING_ON_TOP), "(reason|think|thought).*tok"),
)
COLUMNS = (
    *MAIN_COLUMNS,
    *_PARTS,
    _part("total_tokens", ("total_tokens", "total_token_count")),
    # LiteLLM's spend logs keep the provider's usage as JSON in this cell.
    Column("metadata", str, find=lambda headings: named(headings, ["metadata"]) if "spend" in headings else []),
)


def says_sum(heading: str) -> bool:
    return bool(_WORDS_FOR_A_SUM.search(heading.rpartition(".")[2]))


def has_no_tokens(table: RequestTable) -> Mask:
    empty = np.ones(len(table.values), bool)
    for name in (column.name for column in (*MAIN_COLUMNS, *_PARTS) if column.name in table.headings):
        empty &= table.is_zero_or_blank(name)
    return empty


class _Part(NamedTuple):
    name: str
    # The main count that it belongs to.
    whole: str
    tokens: Counts
    usual: Verdicts
    # Rows in which a part that is larger than its main count proves that the whole column comes on top.
    may_come_on_top: Mask


def lengths_in(table: RequestTable, kept: Mask, chosen: Mapping[str, str], notes: list[str]) -> Workload:
    """An entry for every row of the table. Only those that are `kept` are checked."""
    main = {}
    for column in MAIN_COLUMNS:
        if column.name in table.headings:
            _refuse_disagreement(table, column)
            values = table.values[column.name]
            main[column.name] = (values.fill_null(0) if values.null_count else values).to_numpy()
    total = _tokens(table, "total_tokens") if "total_tokens" in table.headings else None
    if "output_tokens" not in main and total is not None:
        main["output_tokens"] = np.maximum(total - main["prompt_tokens"], 0)
    if total is None and not any(column.name in table.headings for column in (*_PARTS, COLUMNS[-1])):
        _refuse_blanks(table, kept)
        return Workload(main["prompt_tokens"], main["output_tokens"])

    surplus = np.full(len(kept), np.nan)
    if total is not None:
        surplus = np.where(total > 0, total - main["prompt_tokens"] - main["output_tokens"], np.nan)
    # Gemini leaves out a count of 0, as in a stream's first chunk or a reply that was all thoughts.
    _refuse_blanks(table, kept, may_lack_output=(surplus == 0) | _stated(table, "reasoning_tokens", _REASONING_ON_TOP))
    cached = np.maximum(_tokens(table, "cached_tokens"), _in_metadata(table, "cached_tokens"))
    written = np.maximum(_tokens(table, "cache_write_tokens"), _in_metadata(table, "cache_(?:write|creation)_tokens"))
    parts = _parts(table, cached + written, surplus, chosen)
    whole = dict(main)
    for part in parts:
        others = sum(np.where(one.usual == 1, one.tokens, 0) for one in parts if one is not part)
        on_top = _comes_on_top(table, part, main[part.whole], surplus - others, kept)
        whole[part.whole] = whole[part.whole] + np.where(on_top, part.tokens, 0)
        if (added := int(part.tokens[on_top & kept].sum())) > 0:
            what = part.name.replace("_", " ").replace("cached tokens", "tokens of cache reads and writes")
            notes.append(f"{added:,} {what} are added to {table.headings[part.whole]!r}")

    prompt, output = whole["prompt_tokens"], whole["output_tokens"]
    if "cached_tokens" not in table.headings:
        cached = np.maximum(cached, _tokens(table, "prefix_tokens"))
    table.refuse_first(
        kept & (cached + written > prompt),
        "it has more cached tokens than prompt tokens. If they come on top of those, pass "
        + column_flag("prefix_tokens", table.headings.get("cached_tokens", "HEADING")),
    )
    if total is not None:
        requests = table.values["count"].fill_null(1).to_numpy() if "count" in table.headings else 1
        table.refuse_first(
            kept & (total > prompt + output) & (total != (prompt + output).astype(np.int64) * requests),
            f"{table.headings['total_tokens']!r} is more than its prompt and output, so some tokens are not accounted "
            f"for. If those are reasoning, pass {column_flag('output_tokens')} to take the output from the total; "
            f"or pass over it with {column_flag('total_tokens')}",
        )
    return Workload(
        prompt,
        output,
        cached_tokens=cached if cached[kept].any() else None,
        cache_write_tokens=written if written[kept].any() else None,
    )


def _parts(table: RequestTable, cache: Counts, surplus: Verdicts, chosen: Mapping[str, str]) -> list[_Part]:
    def usual(name: str, on_top: Mask | bool, inside: Mask | bool, if_chosen: int) -> Verdicts:
        otherwise = np.full(len(cache), if_chosen if name in chosen else np.nan)
        return np.where(inside, 0, np.where(on_top, 1, otherwise))

    everywhere = np.ones(len(cache), bool)
    says_inside = _stated(table, "cached_tokens", _CACHED_INSIDE) | _stated(
        table, "cache_write_tokens", _WRITTEN_INSIDE
    )
    says_inside |= "metadata" in table.headings
    as_anthropic = _stated(table, "cached_tokens", _CACHE_READ) | _stated(table, "cache_write_tokens", _CACHE_WRITE)
    # LiteLLM keeps Anthropic's names beside a `prompt_tokens` that includes them, and so does OpenTelemetry.
    is_whole = _stated_if(
        table, "prompt_tokens", lambda one: says_sum(one) or bool(re.search("prompt|genai", plain(one)))
    )
    prompt_heading, prefix_heading = (
        plain(table.headings.get(name, "")) for name in ("prompt_tokens", "prefix_tokens")
    )
    as_tracelab = (prompt_heading, prefix_heading) == ("inputlen", "prefixlen")
    is_sum = says_sum(table.headings["prompt_tokens"]) and "prefix_tokens" not in chosen
    thoughts, reasoning = (
        _stated(table, "reasoning_tokens", names) for names in (_REASONING_ON_TOP, _REASONING_INSIDE)
    )
    parts = [
        _Part(
            "cached_tokens",
            "prompt_tokens",
            cache,
            usual("cached_tokens", as_anthropic, says_inside | as_anthropic & is_whole, 0),
            ~says_inside & (as_anthropic | ("cached_tokens" not in chosen)),
        ),
        _Part(
            "prefix_tokens",
            "prompt_tokens",
            _tokens(table, "prefix_tokens"),
            usual("prefix_tokens", as_tracelab, is_sum, 1),
            everywhere,
        ),
        _Part(
            "tool_result_tokens", "prompt_tokens", _tokens(table, "tool_result_tokens"), everywhere * 1.0, everywhere
        ),
    ]
    if "output_tokens" in table.headings:
        verdicts = usual("reasoning_tokens", thoughts, reasoning, 1)
        parts.append(
            _Part("reasoning_tokens", "output_tokens", _tokens(table, "reasoning_tokens"), verdicts, np.isnan(surplus))
        )
    return [part for part in parts if part.tokens.any()]


def _comes_on_top(table: RequestTable, part: _Part, whole: Counts, unexplained: Verdicts, kept: Mask) -> Mask:
    """The numbers decide where they can, and otherwise the provider's definition of the heading."""
    verdicts = np.where(unexplained == part.tokens, 1, np.where(unexplained == 0, 0, part.usual))
    for alike in (part.usual == 0, part.usual == 1, np.isnan(part.usual)):  # A log may mix providers.
        rows = alike & part.may_come_on_top
        if (kept & rows & (part.tokens > whole)).any():
            verdicts[rows] = 1
    heading = table.headings.get(part.name) or table.headings.get("cache_write_tokens", "")
    on_top, inside = column_flag("prefix_tokens", heading), column_flag("cached_tokens", heading)
    if part.whole == "output_tokens":
        on_top, inside = column_flag(part.name, heading), column_flag(part.name, "")
    table.refuse_first(
        kept & (part.tokens > 0) & np.isnan(verdicts),
        f"{heading!r} could be a part of {table.headings[part.whole]!r}, or come on top of it. "
        f"Pass {inside} for a part, or {on_top} if it comes on top",
    )
    return verdicts == 1


def _tokens(table: RequestTable, name: str) -> Counts:
    """The most that any column of this meaning says, since a gateway fills the others with 0."""
    columns = [values.fill_null(0).to_numpy() for values in table.copies.get(name, {}).values()]
    return np.max([np.zeros(len(table.values), np.int64), *columns], axis=0)


def _in_metadata(table: RequestTable, key: str) -> Counts | int:
    if "metadata" not in table.headings:
        return 0
    found = pc.extract_regex(table.values["metadata"], f"""["']{key}["']: *(?P<tokens>\\d{{1,9}})""")
    return pc.struct_field(found, "tokens").cast(pa.int64()).fill_null(0).to_numpy()


def _stated_if(table: RequestTable, name: str, fits: Callable[[str], bool]) -> Mask:
    """The rows that have a value under such a heading."""
    rows = np.zeros(len(table.values), bool)
    for heading, values in table.copies.get(name, {}).items():
        if fits(heading):
            rows |= values.is_valid().to_numpy()
    return rows


def _stated(table: RequestTable, name: str, headings: Sequence[str]) -> Mask:
    return _stated_if(table, name, lambda heading: bool(_ending([heading], headings)))


def _refuse_disagreement(table: RequestTable, column: Column) -> None:
    """A nested copy only fills blanks, where there is a column of the row's own."""
    headings = list(table.copies[column.name])
    rivals = [headings[index] for index in named(headings, (column.name, *column.aliases))] or headings
    for heading in rivals[1:]:
        if pc.any(pc.not_equal(table.values[column.name], table.copies[column.name][heading])).as_py():
            raise InputError(
                f"{table.path}{table.source.headings_place}: {rivals[0]!r} and {heading!r} could each be "
                f"{column.name}. Choose: {column_flag(column.name, 'HEADING')}."
            )


def _refuse_blanks(table: RequestTable, kept: Mask, may_lack_output: Mask | None = None) -> None:
    for name in (column.name for column in MAIN_COLUMNS if column.name in table.headings):
        if table.values[name].null_count:
            blank = kept & table.values[name].is_null().to_numpy()
            if name == "output_tokens" and may_lack_output is not None:
                blank &= ~may_lack_output
            table.refuse_first(blank, f"{name} is missing, and every request needs it")
