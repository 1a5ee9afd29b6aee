"""Loading a Transformers checkpoint or a PEFT adapter."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file, logging

from rollbook.errors import InputError, RollbookError, first_line, require_extra


def load_checkpoint(name: str, option: str) -> tuple[Any, Any]:
    """The model, on the GPU if there is one, and its tokenizer. `option` is how it was named."""
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    looks_local = not name or name.startswith((".", "/", "~")) or name.count("/") > 1
    if looks_local and not (name and Path(source).is_dir()):
        raise InputError(f"{option} is not a folder: give a checkpoint's, or a hub name")
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        # An adapter's layers are filled at random before they are read.
        with _quiet(), torch.random.fork_rng(devices=[]):
            load = _load_adapter if find_adapter_config_file(source) else _load_whole
            # Half precision is slow on most CPUs, and rounds differently in every batch.
            model, tokenizer = load(source, torch.float32 if device.type == "cpu" else "auto")
            return model.to(device).eval(), tokenizer
    except RollbookError:
        raise
    except Exception as error:
        raise InputError(
            f"{option} could not be loaded ({first_line(error)}): give the folder or "
            "hub name of a causal language model that needs no code of its own, or of its adapter"
        ) from error


def _load_whole(source: str, dtype: Any) -> tuple[Any, Any]:
    return _load_model(source, dtype), _load_tokenizer(source)


def _load_adapter(source: str, dtype: Any) -> tuple[Any, Any]:
    require_extra("peft", "train", "a PEFT adapter")
    from peft import PeftConfig, PeftModel

    base = str(PeftConfig.from_pretrained(source).base_model_name_or_path)
    model = _load_model(base, dtype)
    own = cached_file(source, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False)
    tokenizer = _load_tokenizer(source if own else base)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:  # trained with added tokens
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return PeftModel.from_pretrained(model, source, torch_device="cpu"), tokenizer


def _load_model(source: str, dtype: Any) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # Transformers would fill them at random
        raise ValueError(f"it has no weights for {missing[0]}")
    return model


def _load_tokenizer(source: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):  # made up from no files
        raise ValueError("its tokenizer was not saved with it")
    return tokenizer


@contextmanager
def _quiet() -> Iterator[None]:
    """No reports before our one line, and progress bars only on a terminal."""
    verbosity = logging.get_verbosity()
    hide_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity(logging.ERROR)
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hide_bars:
            logging.enable_progress_bar()
