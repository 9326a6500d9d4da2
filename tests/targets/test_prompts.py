import functools
import http.server
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helmeff_ray.config.schema import Prompts
from helmeff_ray.errors import InputError
from helmeff_ray.targets.assets.texts import BOOKS, load_text
from helmeff_ray.targets.assets.tokenizers import HELM_TOKENIZERS, load_tokenizer, prompt_maker, tokenizer_id
from helmeff_ray.targets.cells import Cell, Trial
from helmeff_ray.targets.prompts import PromptMaker
from tests.support.engines import GPT, make_target

GPT2 = "distilbert/distilgpt2"


def maker_for(model_id=GPT2, **prompts):
    return prompt_maker(make_target(id=model_id), load_text(Prompts(**prompts)), seed=0)


def one(maker, length, repeat=0):
    return maker.prompts(Trial(Cell(length, 1), repeat, serial=repeat))[0]


@given(length=st.integers(1, 500), prose=st.integers(0, 20), prefix=st.integers(0, 2), suffix=st.integers(0, 2))
def test_any_length_is_met_exactly(length, prose, prefix, suffix):
    maker = PromptMaker(0, range(10, 99), [5] * prose, [1] * prefix, [2] * suffix)
    assert [len(prompt) for prompt in maker.prompts(Trial(Cell(length, 1, 3), 0, 0))] == [length] * 3


@pytest.mark.parametrize("model_id", [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_real_tokenizers_from_one_token_to_the_full_context(model_id):
    maker, specials = maker_for(model_id), load_tokenizer(model_id).encode("")
    for length in (1, 2, 17, make_target(id=model_id).context_tokens):
        prompt = one(maker, length)
        assert len(prompt) == length
        assert prompt[length - len(specials) :] == specials


def test_no_two_prompts_share_an_opening():
    maker = maker_for()
    prompts = [prompt for serial in range(2000) for prompt in maker.prompts(Trial(Cell(16, 1, 2), 0, serial))]
    assert len({tuple(prompt[:4]) for prompt in prompts}) == 4000


def test_a_users_text_is_used_in_any_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("zebra café ".encode("utf-16"))
    prompt = one(maker_for(source="files", path=str(tmp_path)), 40)
    assert "zebra café" in load_tokenizer(GPT2).decode(prompt)


def test_helms_prompt_files_are_used_as_they_are(tmp_path):
    texts = ["one two three four", "five six seven eight"]
    for index, text in enumerate(texts):
        (tmp_path / f"num_prompt_tokens=4,tokenizer=huggingface_gpt2,id={index}.txt").write_text(text)
        (tmp_path / f"num_prompt_tokens=4,tokenizer=ai21_j1,id={index}.txt").write_text("not these")
    maker = maker_for(source="helm", path=str(tmp_path))
    assert [load_tokenizer(GPT2).decode(one(maker, 4, repeat)) for repeat in range(2)] == texts
    assert len(one(maker, 50)) == 50


def test_books_are_downloaded_once_and_a_wrong_reply_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for number in BOOKS:
        marks = (f"*** {edge} OF THE PROJECT GUTENBERG EBOOK {number} ***" for edge in ("START", "END"))
        (tmp_path / f"{number}.txt").write_text("notice\n{}\nstory {}\n{}\nlicence".format(next(marks), number, *marks))
    (tmp_path / "portal").write_text("<html>Please log in</html>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(InputError, match="not a whole Project Gutenberg book"):
            load_text(Prompts(source="books", books_url=f"{site}/portal"))
        books = Prompts(source="books", books_url=f"{site}/{{id}}.txt")
        first = load_text(books)
        server.shutdown()
    assert first.prose == load_text(books).prose == "\n\n".join(f"story {number}" for number in BOOKS)


def test_helms_twelve_tokenizer_names_are_known():
    for name, hub_id in HELM_TOKENIZERS.items():
        assert tokenizer_id(make_target(architecture=GPT, tokenizer=name)) == hub_id
    for name in ("ai21/j1", "cohere/cohere", "yandex/yalm", "tsinghua/glm"):
        with pytest.raises(InputError, match="tokenizer=huggingface/gpt2"):
            make_target(architecture=GPT, tokenizer=name)
    assert len(HELM_TOKENIZERS) == 8


def test_a_tokenizer_larger_than_the_model_is_refused():
    with pytest.raises(InputError, match="the model only 500"):
        prompt_maker(make_target(architecture=GPT, tokenizer=GPT2), load_text(Prompts()), 0)
