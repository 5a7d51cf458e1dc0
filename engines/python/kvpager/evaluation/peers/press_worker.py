"""Says which of a prompt's tokens kvpress keeps: python press_worker.py MODEL THREADS.

It runs in kvpress's environment, and imports nothing of kvpager's. Each line of input is a JSON
request. The reply is an empty line, once `path` holds a mask [layer, head, token] for each press.
"""

import contextlib
import json
import runpy
import sys
from pathlib import Path
from typing import Any

import torch

PRESSES = ("snapkv", "ada-snapkv", "expected", "ada-expected", "kvzip")


def _make_press(name: str, ratio: float) -> Any:
    import kvpress

    removed = 1 - 1 / ratio
    if name.endswith("snapkv"):
        press = kvpress.SnapKVPress(removed)
    else:
        press = kvpress.ExpectedAttentionPress(removed, epsilon=0.01)
    return kvpress.AdaKVPress(press) if name.startswith("ada-") else press


def _take_mask(attention: Any, keys: torch.Tensor) -> torch.Tensor:
    """A press that keeps unequal heads leaves its losers on the module. This clears them."""
    kept = torch.ones(keys.shape[:3], dtype=torch.bool)
    kept[attention.masked_key_indices] = False
    attention.masked_key_indices = None
    return kept[0]


def _press_layer(press: Any, attention: Any, inputs: dict[str, Any]) -> torch.Tensor:
    held = inputs["past_key_values"].layers[attention.layer_idx]
    keys, _ = press.compress(
        attention, inputs["hidden_states"], held.keys, held.values, None, inputs
    )
    if getattr(attention, "masked_key_indices", None) is not None:
        return _take_mask(attention, held.keys)
    # Survivors come back without their places, but no two positions have the same key.
    probe = torch.arange(1, keys.shape[-1] + 1, dtype=torch.float64).sqrt()
    survivors, everyone = (x[0].double() @ probe for x in (keys, held.keys))
    distances = (survivors[:, :, None] - everyone[:, None]).abs()
    kept = torch.zeros(held.keys.shape[1:3], dtype=torch.bool)
    return kept.scatter_(1, distances.argmin(-1), True)


def _kvzip(model: Any, cache: Any, masks: dict[float, list[torch.Tensor]]) -> Any:
    """A press that scores once, and then cuts at each ratio of `masks`."""
    import kvpress

    press = kvpress.KVzipPress(0.5)
    cut = press.compress_post

    def cut_at_each_ratio(_: Any) -> None:
        for ratio, layers in masks.items():
            press.compression_ratio = 1 - 1 / ratio
            cut(model)
            for layer, held in zip(model.model.layers, cache.layers, strict=True):
                layers.append(_take_mask(layer.self_attn, held.keys))

    press.compress_post = cut_at_each_ratio
    return press


def _masks(model: Any, ids: torch.Tensor, wanted: list[tuple[str, float]]) -> list[torch.Tensor]:
    """All presses share one prefill."""
    from transformers import DynamicCache

    masks: list[list[torch.Tensor]] = [[] for _ in wanted]
    pairs = list(zip(wanted, masks, strict=True))
    presses = [(_make_press(*key), layers) for key, layers in pairs if key[0] != "kvzip"]
    zipped = {ratio: layers for (name, ratio), layers in pairs if name == "kvzip"}

    def after_attention(attention: Any, _args: Any, inputs: dict[str, Any], _output: Any) -> None:
        for press, layers in presses:
            layers.append(_press_layer(press, attention, inputs))

    cache = DynamicCache()
    with contextlib.ExitStack() as stack:
        if zipped:
            press = _kvzip(model, cache, zipped)
            stack.enter_context(press(model))
            # It would leave a chat template's opening unscored, and these prompts have none.
            press.prefix_length = press.n_sink
        for layer in model.model.layers:
            layer.self_attn.rotary_emb = model.model.rotary_emb
            hook = layer.self_attn.register_forward_hook(after_attention, with_kwargs=True)
            stack.enter_context(hook)
        model.model(input_ids=ids, past_key_values=cache)
    return [torch.stack(layers) for layers in masks]


def _serve(name: str, nr_threads: str) -> None:
    import transformers

    replies, sys.stdout = sys.stdout, sys.stderr
    torch.set_num_threads(int(nr_threads))
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    runpy.run_path(str(Path(__file__).parents[1] / "onednn.py"))["use_onednn"](model)
    for line in sys.stdin:
        request = json.loads(line)
        torch.save(_masks(model, torch.tensor(request["ids"]), request["presses"]), request["path"])
        print(file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
