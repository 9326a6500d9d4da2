"""The prose that prompts are cut from."""

import http.client
import re
import urllib.request
from pathlib import Path

from helmeff_ray.config.schema import Prompts
from helmeff_ray.errors import InputError, describe
from helmeff_ray.network import proxy_for
from helmeff_ray.targets.assets.cache import cache_folder, write_to_cache
from helmeff_ray.targets.prompts import PromptText
from helmeff_ray.textfile import decode, read_text

# Project Gutenberg's numbers for the five books that HELM cut its prompts from.
BOOKS = (11, 1342, 1661, 1184, 2554)
# Enough for any variety that matters; every worker tokenizes this much when it loads.
_MOST_CHARACTERS = 1_000_000
_LARGEST_BOOK_BYTES = 20_000_000
_HELM_FILE = re.compile(r"num_prompt_tokens=(\d+),tokenizer=([^,]+),id=(\d+)\.txt")


def load_text(prompts: Prompts) -> PromptText:
    paths = [Path(path).expanduser() for path in prompts.path or ()]
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"prompts.path: there is no file or folder {missing[0]}.")
    files = [file for path in paths for file in (sorted(path.rglob("*.txt")) if path.is_dir() else [path])]
    if prompts.source == "helm":
        return _helm_prompts(files)
    if prompts.source == "books":
        files = [_book(number, prompts.books_url) for number in BOOKS]
    elif prompts.source == "filler":
        files = [Path(__file__).with_name("filler.txt")]
    share = _MOST_CHARACTERS // max(1, len(files))
    prose = "\n\n".join(_without_gutenberg_notices(read_text(file))[:share] for file in files).strip()
    if not prose:
        raise InputError(f"prompts.path: there is no text in {', '.join(map(str, paths))}.")
    return PromptText(prompts.source, prose)


def _without_gutenberg_notices(text: str) -> str:
    text = re.split(r"\*\*\* ?START OF TH\w+ PROJECT GUTENBERG.*", text, maxsplit=1)[-1]
    return re.split(r"\*\*\* ?END OF TH\w+ PROJECT GUTENBERG", text, maxsplit=1)[0].strip()


def _helm_prompts(files: list[Path]) -> PromptText:
    named = [(match, file) for file in files if (match := _HELM_FILE.fullmatch(file.name))]
    if not named:
        raise InputError("prompts.path holds no file named like num_prompt_tokens=16,tokenizer=NAME,id=0.txt.")
    instances: dict[str, dict[int, list[str]]] = {}
    longest = ""
    for match, file in sorted(named, key=lambda pair: int(pair[0][3])):
        text = read_text(file)
        instances.setdefault(match[2], {}).setdefault(int(match[1]), []).append(text)
        longest = max(longest, text, key=len)
    return PromptText("helm", longest, instances)


def book_path(number: int) -> Path:
    return cache_folder() / "books" / f"{number}.txt"


def _book(number: int, url_pattern: str) -> Path:
    path = book_path(number)
    if path.is_file():
        return path
    url = url_pattern.replace("{id}", str(number))
    try:
        proxies = urllib.request.ProxyHandler(None if proxy_for(url) else {})
        with urllib.request.build_opener(proxies).open(url, timeout=60) as reply:
            text = decode(reply.read(_LARGEST_BOOK_BYTES), url)
        # A login portal or a cut connection must not be cached as a book.
        if not re.search(r"END OF TH\w+ PROJECT GUTENBERG", text):
            raise OSError("the reply is not a whole Project Gutenberg book")
        write_to_cache(path, text)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot download {url} ({describe(error)}). Put it at {path}, or use prompts.source=filler."
        ) from error
    return path
