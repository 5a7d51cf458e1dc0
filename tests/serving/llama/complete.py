"""The example program's twin for llama-cpp-python. With --none it has no cache."""

import sys

import llama_cpp

import kvpager
from kvpager.llama_cpp import PrefixCache

path, option, place, text = sys.argv[1:]
model = llama_cpp.Llama(path, n_ctx=512, n_threads=1, n_threads_batch=1, verbose=False)
settings = {"--disk": {"disk": place, "store_size": "64M"}, "--daemon": {"daemon": place}}
with kvpager.Pager("128M", **settings.get(option, {})) as pager:
    if option != "--none":
        model.set_cache(PrefixCache(model, pager))
    llama_cpp.llama_perf_context_reset(model.ctx)
    result = model(text, max_tokens=16, temperature=0)
# llama.cpp's own count of the tokens that it decoded in batches.
nr_computed = llama_cpp.llama_perf_context(model.ctx).n_p_eval
nr_tokens = result["usage"]["prompt_tokens"]
print(f"{nr_tokens - nr_computed} of {nr_tokens} prompt tokens were cached", file=sys.stderr)
print(result["choices"][0]["text"])
