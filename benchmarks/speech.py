"""Two published speech models through `map`, against a loop over the original.

    python -m benchmarks.speech FOLDER [piper] [kokoro]

This downloads the models from Hugging Face (390 MB). FOLDER keeps the converted files.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import rebatch
from rebatch import host
from rebatch.benchmark.timing import best_times
from rebatch.runner.runner import Runner
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings

# "Good morning.", "Open the door.", "Thank you." and "Turn left now.", as phonemes.
SENTENCES = ["ɡʊd mˈɔːɹnɪŋ.", "ˈoʊpən ðə dˈɔːɹ.", "θˈæŋk juː.", "tˈɜːn lˈɛft nˈaʊ."]  # noqa: RUF001
RTOL = 1e-3  # how far the audio may be from the original's, as a fraction of its peak


@dataclass
class Voice:
    model: Path
    row: Callable[[str], Row]
    options: dict[str, object]  # for `rebatch.convert`


def piper() -> Voice:
    repository = "rhasspy/piper-voices"
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    config = Path(hf_hub_download(repository, f"{name}.json")).read_text("utf-8")
    table = json.loads(config)["phoneme_id_map"]

    def row(sentence: str) -> Row:
        ids = [
            number for symbol in f"^{'_'.join(['', *sentence, ''])}$" for number in table[symbol]
        ]
        scales = np.float32([0, 1, 0])  # the first and the last scale the noise
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}

    model = Path(hf_hub_download(repository, name))
    return Voice(model, row, {"axes": {"scales": "shared"}})


def kokoro() -> Voice:
    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    tokenizer = Path(hf_hub_download(repository, "tokenizer.json")).read_text("utf-8")
    table = json.loads(tokenizer)["model"]["vocab"]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)

    def row(sentence: str) -> Row:
        ids = [table[symbol] for symbol in f"${sentence}$"]
        return {"input_ids": np.array([ids]), "style": style, "speed": np.float32([1])}

    return Voice(Path(hf_hub_download(repository, "onnx/model.onnx")), row, {"loop_all": True})


VOICES = {"piper": piper, "kokoro": kokoro}


def equal_lengths(voice: Voice) -> list[Row]:
    """The sentences cut to the shortest, so that they make one batch."""
    return [voice.row(sentence[: min(map(len, SENTENCES))]) for sentence in SENTENCES]


def measure(voice: Voice, batched: Path, rounds: int) -> None:
    if not batched.exists():
        conversion = rebatch.convert(
            voice.model, batched, pad_ragged=True, verify=False, **voice.options
        )
        print(f"  {len(conversion.looped)} of {conversion.nodes_before} nodes are looped")
    original = Session(voice.model, RuntimeSettings(threads=1))
    runner = rebatch.load(batched, threads=1)
    mixed = [voice.row(sentence) for sentence in SENTENCES]
    ways = {
        "map, mixed lengths": (mixed, lambda rows: list(runner.map(rows))),
        "one batch, equal lengths": (equal_lengths(voice), lambda rows: _as_batch(runner, rows)),
    }
    for name, (rows, run) in ways.items():
        calls = {
            "loop": lambda rows=rows: [original.run(row) for row in rows],
            "batched": functools.partial(run, rows),
        }
        error = max(map(_difference, calls["batched"](), calls["loop"]()))
        seconds = best_times(calls, rounds, clock=time.process_time)
        print(
            f"  {name}: {seconds['loop'] / seconds['batched']:.2f}x the loop's speed "
            f"({seconds['batched']:.2f} s against {seconds['loop']:.2f} s), "
            f"audio within {error:.1e} of its peak",
            flush=True,
        )
        if not error <= RTOL:
            raise SystemExit("The audio is not the original's.")


def _as_batch(runner: Runner, rows: list[Row]) -> list[Row]:
    """`map` measures which batch size pays, and may choose 1. This leaves it no choice."""
    feed = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    feed |= {name: rows[0][name] for name in feed if runner.inputs[name].batch_axis is None}
    (name, audio), (_, lengths) = runner.step(feed).items()
    return [{name: audio[k : k + 1, ..., :length]} for k, length in enumerate(lengths)]


def _difference(got: Row, want: Row) -> float:
    ((name, audio),) = want.items()
    if got[name].shape != audio.shape:
        raise SystemExit(f"The audio has the shape {got[name].shape}, not {audio.shape}.")
    return float(np.abs(got[name] - audio).max() / np.abs(audio).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("voices", nargs="*", help=f"any of {', '.join(VOICES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.voices) - set(VOICES):
        parser.error(f"no such voice: {', '.join(unknown)}")
    given.folder.mkdir(parents=True, exist_ok=True)
    print(f"{host.cpu_model()}, CPU time on one thread")
    for name in given.voices or VOICES:
        print(name, flush=True)
        measure(VOICES[name](), given.folder / f"{name}_batch.onnx", given.rounds)


if __name__ == "__main__":
    main()
