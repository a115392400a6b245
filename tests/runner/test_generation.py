"""The recipe for generating text gives each prompt the tokens that it gets alone."""

import runpy

import torch
from runner.models import converted
from support import ROOT

import rebatch

WIDTH, WORDS, LAYERS, HEADS = 16, 40, 2, 2


def small_gpt2():
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (1024, WIDTH)}
    parts = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    parts |= {"ln_1": (1,), "ln_2": (1,)}
    named = {f"h.{k}.{name}": sizes for k in range(LAYERS) for name, sizes in parts.items()}
    for name, sizes in (named | {"ln_f": (1,)}).items():
        shapes[f"{name}.weight"] = [WIDTH * size for size in sizes]
        shapes[f"{name}.bias"] = [WIDTH * sizes[-1]]
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(*shape, generator=generator) / 2 for name, shape in shapes.items()}


def alone(step, prompt, most_tokens, end):
    text, past = list(prompt), [torch.zeros(2, 1, HEADS, 0, WIDTH // HEADS)] * LAYERS
    for place in range(len(prompt) + most_tokens - 1):
        logits, *past = step(torch.tensor([[text[place]]]), *past)
        if place + 1 == len(text):
            if logits.argmax() == end:
                break
            text.append(logits.argmax().item())
    return text


def test_prompts_of_different_lengths_share_a_batch(tmp_path, low_effort):
    example, weights = runpy.run_path(str(ROOT / "examples/generation.py")), small_gpt2()
    original = example["export"](weights, LAYERS, HEADS, tmp_path / "m.onnx")
    runner, step = rebatch.load(converted(original, verify=True), 4), example["Step"](weights)
    prompts = [[1, 2, 3, 4, 5, 6], [7], [8, 9, 10], [11, 12]]
    for end in (-1, alone(step, prompts[0], 8, -1)[8]):
        want = [alone(step, prompt, 8, end) for prompt in prompts]
        assert example["generate"](runner, prompts, 8, end) == want
    assert len(want[0]) < 14
