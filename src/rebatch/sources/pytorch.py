"""Load a PyTorch checkpoint: an exported program, or a factory function with weights."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rebatch.errors import ModelError, RebatchError
from rebatch.runtime.arrays import Array, Row
from rebatch.settings import Factory
from rebatch.sources.export import export_module, leaves, map_tensors, split_arguments, torch
from rebatch.sources.training import training_mode_advice


@dataclass
class Module:
    """A PyTorch module, its example inputs, and the options for exporting it."""

    net: Any
    example: tuple[Any, ...]
    options: dict[str, Any]

    @classmethod
    def load(cls, location: str, factory: Factory | None) -> Module:
        try:
            return _from_factory(factory) if factory else _from_program(Path(location))
        except (RebatchError, MemoryError):
            raise
        except Exception as error:  # the user's own code runs here
            raise ModelError(f"Cannot load {location}: {type(error).__name__}: {error}") from error

    def export(self, path: Path) -> None:
        try:
            options = dict(self.options)
            tolerances = {key: options.pop(key) for key in ("rtol", "atol") if key in options}
            export_module(self.net, self.example, path, options, **tolerances)
        except (RebatchError, MemoryError):
            raise
        except Exception as error:
            raise ModelError(f"PyTorch cannot export the module: {str(error)[:600]}") from error

    @contextlib.contextmanager
    def eager_calls(
        self, rows: Sequence[Row], feed: Row, batch: int, threads: int
    ) -> Iterator[tuple[list[Callable[[], Any]], int]]:
        """Yield the calls that the benchmark times, and the number of rows in each call.

        There is one call on `feed` if the module accepts this batch, and otherwise one per row.
        """
        torch.set_num_threads(threads)
        net = self.net.module() if isinstance(self.net, torch.export.ExportedProgram) else self.net
        example = split_arguments(net, self.example, self.options)

        def call_on(arrays: Row) -> Callable[[], Any]:
            tensors = iter(map(_as_tensor, arrays.values()))
            arguments, keywords = map_tensors(lambda tensor: next(tensors, tensor), example)
            return lambda: net(*arguments, **keywords)

        with torch.inference_mode():
            row_size = sum(leaf.numel() for leaf in leaves(call_on(rows[0])())[:1])
            try:
                takes_batch = leaves(call_on(feed)())[0].numel() == row_size * batch
            except (RuntimeError, AssertionError, ValueError, IndexError, TypeError):
                takes_batch = False
            calls = [call_on(feed)] if takes_batch else list(map(call_on, rows))
            yield calls, batch if takes_batch else 1


def _as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype("float32"), dtype=torch.bfloat16)
    return torch.tensor(array)


def _from_program(path: Path) -> Module:
    program = torch.export.load(path)
    if program.example_inputs is None:
        raise ModelError(f"{path} was saved without its example inputs. Save it again with them.")
    if advice := training_mode_advice(program):
        raise ModelError(f"Cannot use {path}. {advice}")
    # The export keeps the program's dynamic axes. Which of them is the batch is found later.
    example, keywords = program.example_inputs
    return Module(program, tuple(example), {"dynamo": True, "kwargs": keywords})


def _from_factory(factory: Factory) -> Module:
    module_name, _, name = factory.factory.rpartition(":")
    if factory.file is None:
        python_module = importlib.import_module(module_name)
    else:
        sys.path.append(str(factory.file.parent))
        module_name = f"rebatch_factory_{factory.file.stem}"
        spec = importlib.util.spec_from_file_location(module_name, factory.file)
        assert spec is not None and spec.loader is not None
        python_module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(python_module)
    torch.manual_seed(0)  # a factory without weights must build the same module in every job
    returned = getattr(python_module, name)(**factory.arguments)
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    if not is_pair or not isinstance(returned[0], torch.nn.Module):
        raise ModelError(
            f"{factory.factory} must return a module and its example inputs for one row."
        )
    net, example = returned
    if factory.weights is not None:
        _load_weights(net, factory.weights)
    arguments = example if isinstance(example, tuple) else (example,)
    return Module(net.eval(), arguments, dict(factory.export))


def _load_weights(net: torch.nn.Module, path: Path) -> None:
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import load_model

        load_model(net, path)
        return
    try:
        net.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} holds more than weights, and loading it could run code. Save the module's "
            "`state_dict()` alone, or use safetensors."
        ) from error
