"""Continue a prompt, with the KV cache held to a memory budget."""

import argparse
import json
import sys
import time
from typing import Any

from ..errors import DeviceMissingError, InvalidArgumentError, PagerError
from ..pager import Pager
from ..policy import PolicyTraits, check_policy, policy_traits
from .common import (
    PASSWORD_VARIABLE,
    count,
    daemon_password,
    device,
    fit_context,
    format_size,
    load_config,
    load_model,
    load_tokenizer,
    note,
    plain_memory_errors,
    size,
)
from .swap_folder import default_swap_folder
from .text_file import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a name on the model hub, or a folder")
    add("--prompt-file", required=True, metavar="FILE", help="plain text; - is standard input")
    add("--encoding", metavar="NAME", help="of the prompt file (default: detected)")
    add("--ram", type=size, metavar="SIZE", help="the cache's budget (default: half of memory)")
    add(
        "--disk",
        metavar="DIR",
        help="folder for swap and cached prompts (default: only swap, in ~/.cache/kvpager/swap)",
    )
    add("--disk-size", type=size, metavar="SIZE", help="for both (default: 90%% of free space)")
    add("--no-reuse", action="store_true", help="use --disk only for swap")
    add(
        "--daemon",
        nargs="?",
        const=True,
        metavar="SOCKET",
        help="share prompts through this kvpagerd, or the default one; --disk is then only for "
        f"swap. A password is taken from {PASSWORD_VARIABLE}",
    )
    add("--daemon-deadline", type=float, metavar="SECONDS", help="for its answers (default: 2)")
    add("--device", type=device, metavar="NAME", help="cpu (default), cuda or cuda:N")
    add(
        "--device-mem",
        type=size,
        metavar="SIZE",
        help="the cache's budget on the GPU; implies --device cuda (default: half of what is free)",
    )
    add("--policy", default="exact", metavar="SPEC", help="such as auto:ratio=5 (default: exact)")
    add("--max-new-tokens", type=count, default=64, metavar="N", help="default: 64")
    add("--threads", type=count, metavar="N", help="default: torch's choice")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16", "auto"),
        default="float32",
        help="of the weights and the cache; auto is the checkpoint's (default: float32)",
    )
    add("--no-chat-template", action="store_true", help="continue the text as it is")


def run(args: argparse.Namespace) -> None:
    check_policy(args.policy)
    if args.daemon is not None and args.no_reuse:
        raise InvalidArgumentError("--daemon is for reuse, which --no-reuse turns off")
    prompt = read_text(args.prompt_file, args.encoding)
    disk = str(default_swap_folder()) if args.disk is None else args.disk
    try:
        pager = Pager(
            args.ram,
            disk,
            disk_size=args.disk_size,
            daemon=args.daemon,
            daemon_password=daemon_password() if args.daemon else None,
            daemon_deadline=args.daemon_deadline,
            device=args.device,
            device_mem=args.device_mem,
            threads=args.threads,
        )
    except DeviceMissingError:
        raise
    except PagerError as error:
        raise InvalidArgumentError(str(error)) from None
    with pager, plain_memory_errors():
        result = _generate(args, prompt, pager) | {"disk": disk}
    print(json.dumps(result) if args.json else "\n" + _summary(result))


def _generate(args: argparse.Namespace, prompt: str, pager: Pager) -> dict[str, Any]:
    import torch
    from transformers import TextStreamer

    from ..transformers import PagedCache

    if args.threads:
        torch.set_num_threads(args.threads)
    config = load_config(args.model).get_text_config(decoder=True)
    tokenizer = load_tokenizer(args.model)
    ids = _encode(tokenizer, prompt, use_template=not args.no_chat_template)
    max_new_tokens = fit_context(config, len(ids), args.max_new_tokens, args.policy)
    model = load_model(args.model, args.dtype)
    _move_to_device(model, pager, has_budget=args.device_mem is not None)
    reuse = pager.has_daemon or (args.disk is not None and not args.no_reuse)
    with PagedCache(
        model, policy=args.policy, pager=pager, tokenizer=tokenizer, reuse=reuse
    ) as cache:
        progress = _Progress(cache, len(ids))
        model.register_forward_hook(progress)
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        output = model.generate(
            input_ids=torch.tensor([ids], device=model.device),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long, device=model.device),
            cache=cache,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            # One row never pads, but transformers warns where no pad is named.
            pad_token_id=tokenizer.pad_token_id or 0,
            streamer=None if args.json else streamer,
        )
        new_ids = output[0, len(ids) :].tolist()
        return {
            "model": args.model,
            "model_device": str(model.device),
            "device": pager.device,
            "policy": args.policy,
            "reuse": reuse,
            "text": tokenizer.decode(new_ids, skip_special_tokens=True),
            "token_ids": new_ids,
            "prompt_tokens": len(ids),
            "new_tokens": len(new_ids),
            "prefill_seconds": progress.prefilled - progress.started,
            "decode_seconds": time.perf_counter() - progress.prefilled,
        } | cache.stats()


def _move_to_device(model: Any, pager: Pager, has_budget: bool) -> None:
    import torch

    if pager.device == "cpu":
        return
    if not torch.cuda.is_available():
        note(f"torch cannot use CUDA, so only the cache is on {pager.device}, which is slow")
        return
    model.to(pager.device)
    if not has_budget:
        # The pager's default was measured before the weights came.
        pager.set_device_budget(torch.cuda.mem_get_info(pager.device)[0] // 2)


def _encode(tokenizer: Any, prompt: str, use_template: bool) -> list[int]:
    templated = use_template and bool(tokenizer.chat_template)
    if templated:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids: list[int] = tokenizer(prompt, add_special_tokens=not templated, verbose=False).input_ids
    if not ids:
        raise InvalidArgumentError("the prompt has no tokens: does the model have a tokenizer?")
    return ids


class _Progress:
    """A forward hook that reports on the prompt, and times it."""

    def __init__(self, cache: Any, nr_prompt: int) -> None:
        self._cache = cache
        self._nr_prompt = nr_prompt
        self.started = self.prefilled = time.perf_counter()
        note(f"reading a prompt of {nr_prompt} tokens")

    def __call__(self, model: Any, *_: object) -> None:
        from .._torch import synchronize

        done = self._cache.get_seq_length()
        if done > self._nr_prompt:
            return
        synchronize(model.device)
        self.prefilled = time.perf_counter()
        if sys.stderr.isatty():
            end = "\n" if done == self._nr_prompt else ""
            print(f"\rkvpager: {done}/{self._nr_prompt}", end=end, file=sys.stderr, flush=True)


def _summary(result: dict[str, Any]) -> str:
    line = (
        f"KV cache: {format_size(result['cache_logical_bytes'])} for {result['cache_tokens']} "
        f"tokens; RAM peaked at {format_size(result['resident_peak_bytes'])} of "
        f"{format_size(result['budget_bytes'])}; "
    )
    if result["device"] != "cpu":
        line += (
            f"{result['device']} at {format_size(result['device_peak_bytes'])} of "
            f"{format_size(result['device_budget_bytes'])}, with {result['pages_offloaded']} "
            "pages offloaded; "
        )
    if PolicyTraits.LOSSY in policy_traits(result["policy"]):
        kept = result["cache_kept_tokens"] / (result["cache_streams"] * result["cache_tokens"])
        line += (
            f"{result['policy']} kept {kept:.0%} of them in "
            f"{format_size(result['cache_footprint_bytes'])}; "
        )
    if result["cache_latent_tokens"]:
        line += (
            f"{result['cache_latent_tokens'] / result['cache_kept_tokens']:.0%} are latent, beside "
            f"{format_size(result['cache_projection_bytes'])} of projections; "
        )
    if result["recall_tokens"]:
        per_token = format_size(result["refault_bytes"] // result["recall_tokens"])
        line += f"it read {per_token} of the rest back for each token; "
    if result["reuse"]:
        line += f"{result['tokens_reused']} of the prompt's {result['prompt_tokens']} were reused; "
    if not result["pages_spilled"]:
        return line + ("nothing was swapped" if result["reuse"] else "nothing went to disk")
    return line + (
        f"{format_size(result['swap_peak_bytes'])} on disk in {result['disk']} "
        f"({result['pages_spilled']} pages spilled, {result['pages_faulted']} faulted)"
    )
