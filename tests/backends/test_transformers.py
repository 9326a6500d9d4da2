import pytest
import torch

from helmeff_ray.backends.model_files import checked_config
from helmeff_ray.backends.protocol import Seat
from helmeff_ray.backends.transformers.backend import TransformersBackend
from helmeff_ray.errors import InputError
from helmeff_ray.targets.assets.tokenizers import load_tokenizer
from tests.support.engines import GPT, LLAMA, T5, Ranks, make_target

PRETRAINED = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
TEXT = "translate English to German: The ferry leaves the north landing at ten past six, and the baker"


def library_tokens(worker, prompts, count):
    model = worker.backend.model
    model.generation_config.eos_token_id = None
    prompt = torch.tensor(prompts, device=model.device)
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)
    return output[:, -count:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("model_id", PRETRAINED)
def test_greedy_tokens_equal_the_librarys_own(model_id):
    prompts = [load_tokenizer(model_id).encode(TEXT)]
    with Ranks(make_target(id=model_id)) as engine:
        (tokens,) = engine.generate(prompts, 12).tokens
        assert [tokens] == engine.call(library_tokens, prompts, 12)
    assert len(set(tokens)) > 4


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [GPT | {"initializer_range": 0.3}, LLAMA | {"initializer_range": 0.3}])
def test_greedy_tokens_equal_the_librarys_own_on_a_gpu(architecture):
    prompts = [list(range(20, 40)), list(range(50, 70))]
    with Ranks(make_target(architecture=architecture, dtype="float32"), "cuda:0") as engine:
        tokens = engine.generate(prompts, 16).tokens
        assert tokens == engine.call(library_tokens, prompts, 16)
    assert len(set(tokens[0])) > 4


@pytest.mark.vllm
def test_vllm_gives_the_same_greedy_tokens():
    prompts = [load_tokenizer(PRETRAINED[1]).encode(TEXT)]
    answers = []
    for backend in ("transformers", "vllm"):
        with Ranks(make_target(id=PRETRAINED[1], backend=backend)) as engine:
            answers.append(engine.generate(prompts, 12).tokens)
    assert answers[0] == answers[1]


@pytest.mark.parametrize("architecture", [GPT, T5], ids=["causal", "encoder-decoder"])
def test_decode_steps_feed_one_token_each(architecture):
    target = make_target(architecture=architecture, dtype="float32")
    backend, lengths = TransformersBackend(target, Seat(device="cpu")), []
    embedding = backend.model.get_decoder().get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    backend.generate([[5] * 10], 4, 1)
    assert lengths[-3:] == [1, 1, 1]


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        (LLAMA | {"num_key_value_head": 1}, "Did you mean num_key_value_heads"),
        ({key: value for key, value in LLAMA.items() if key != "intermediate_size"}, "ffn=11008"),
    ],
)
def test_an_architecture_that_the_library_would_read_differently_is_refused(architecture, message):
    with pytest.raises(InputError, match=message):
        checked_config(make_target(architecture=architecture))
