"""Generate text with distilgpt2 from prompts of different lengths, all in one batch.

    python examples/generation.py "The robot walked" "Once upon a time, in a land far away,"

It needs the extras `torch` and `hub`, and `tokenizers` 1.0. The hub has only the weights, so
`Step` and `export` first make the kind of file that is usually shipped: one token, at batch 1.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from torch.nn import functional

import rebatch

END_OF_TEXT = 50256


def generate(runner, prompts: list[list[int]], most_tokens: int, end: int) -> list[list[int]]:
    """Each row reads its prompt and then its own likeliest tokens, until it is finished."""
    runner.reset()  # each cache is empty
    texts, rows, place = [list(prompt) for prompt in prompts], list(range(len(prompts))), 0
    while rows:
        tokens = [[texts[row][place]] for row in rows]
        likeliest = runner.step({"token": tokens}, rows=rows)["logits"].argmax(-1)
        place += 1
        for row, token in zip(rows, likeliest.tolist(), strict=True):
            if place == len(texts[row]) < len(prompts[row]) + most_tokens and token != end:
                texts[row].append(token)
        rows = [row for row in rows if place < len(texts[row])]
    return texts


class Step(torch.nn.Module):
    """GPT-2 for one token. Each layer's cache has the shape [2, 1, heads, length, head size]."""

    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        super().__init__()
        for name, weight in weights.items():
            self.register_buffer(name.removeprefix("transformer.").replace(".", "_"), weight)

    def forward(self, token: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x, present = self.wte_weight[token[:, 0]] + self.wpe_weight[past[0].shape[3]], []
        for k, cache in enumerate(past):
            parts = self.linear(f"h_{k}_attn_c_attn", self.norm(f"h_{k}_ln_1", x))
            parts = parts.reshape(3, 1, cache.shape[2], 1, -1)
            present.append(torch.cat([cache, parts[1:]], 3))
            mixed = functional.scaled_dot_product_attention(parts[0], *present[-1])
            x = x + self.linear(f"h_{k}_attn_c_proj", mixed.reshape(1, -1))
            wide = self.linear(f"h_{k}_mlp_c_fc", self.norm(f"h_{k}_ln_2", x))
            x = x + self.linear(f"h_{k}_mlp_c_proj", functional.gelu(wide, approximate="tanh"))
        return self.norm("ln_f", x) @ self.wte_weight.T, *present

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return x @ self.get_buffer(f"{name}_weight") + self.get_buffer(f"{name}_bias")

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        scale, bias = self.get_buffer(f"{name}_weight"), self.get_buffer(f"{name}_bias")
        return functional.layer_norm(x, scale.shape, scale, bias)


def export(weights: dict[str, torch.Tensor], layers: int, heads: int, path: Path) -> Path:
    step = Step(weights)
    positions, width = step.wpe_weight.shape
    past = [torch.zeros(2, 1, heads, 3, width // heads) for _ in range(layers)]
    length = {3: torch.export.Dim("length", max=positions - 1)}
    rebatch.export(
        step,
        (torch.zeros(1, 1, dtype=torch.long), *past),
        path,
        input_names=["token", *(f"past_{k}" for k in range(layers))],
        output_names=["logits", *(f"present_{k}" for k in range(layers))],
        dynamic_shapes=(None, (length,) * layers),
    )
    return path


def main(sentences: list[str]) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from tokenizers import Tokenizer

    names = "config.json", "model.safetensors", "tokenizer.json"
    config, weights, words = (hf_hub_download("distilbert/distilgpt2", name) for name in names)
    sizes, tokenizer = json.loads(Path(config).read_text()), Tokenizer.from_file(words).compile()
    with tempfile.TemporaryDirectory() as folder:
        path = export(load_file(weights), sizes["n_layer"], sizes["n_head"], Path(folder, "m.onnx"))
        rebatch.convert(path, batched := Path(folder, "m_batch.onnx"))
        runner = rebatch.load(batched, batch=len(sentences))
    prompts = [tokenizer.encode(sentence).ids for sentence in sentences]
    for text in generate(runner, prompts, 20, END_OF_TEXT):
        print(repr(tokenizer.decode(text)))


if __name__ == "__main__":
    main(sys.argv[1:])
