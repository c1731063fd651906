"""How far each FP8 setting moves the logprobs of some pages of this project's manual.

python ops/benchmarks/quantization.py MODEL [--docs FOLDER] [--skip-kv-cache]

The truth is `transformers` in float32. The engines run in this process, on a GPU if there is one.
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from texts import released_text
from transformers import AutoModelForCausalLM, AutoTokenizer

from appliance.config.engine import EngineConfig
from appliance.config.settings import Settings
from appliance.engine.builder import build_engine
from appliance.frontend.startup.model import read_model
from appliance.protocol.request import LogprobOptions, Request, Sampling

PAGES = ("api", "admin", "adapters", "deployment")
CHARACTERS = 3000  # Of each page.
WEIGHT_SETTINGS = [{}, {"quantization": "w8a16_fp8"}, {"quantization": "w8a8_fp8"}]
KV_SETTINGS = [{"kv_cache_dtype": "fp8_e4m3"}, {"kv_cache_dtype": "fp8_e5m2"}]


@torch.no_grad()
def exact_logprobs(model: str, prompts: list[list[int]]) -> list[float]:
    """The logprob of each token but a prompt's first, in float32."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    torch.nn.Module.to(reference, device)
    logprobs = []
    for prompt in prompts:
        ids = torch.tensor(prompt, device=device)
        table = reference(ids[None]).logits[0, :-1].log_softmax(1)
        logprobs += table.gather(1, ids[1:, None])[:, 0].tolist()
    return logprobs


def engine_logprobs(model: str, prompts: list[list[int]], settings: Settings) -> list[float]:
    """The same from an engine, whose steps are small enough that no attention is compiled."""
    info, _ = read_model(model, settings)
    config = EngineConfig(
        info,
        kv_dtype=settings.kv_cache_dtype,
        max_total_tokens=8192,
        step_tokens=512,
        slots=1,
        warm_up=False,
        decode_graphs=False,
        prompt_graphs=False,
    )
    engine = build_engine(config)
    logprobs = []
    for index, prompt in enumerate(prompts):
        options = LogprobOptions(0, prompt_from=0)
        engine.scheduler.add(Request(index, prompt, Sampling(0), logprob_options=options))
        while not engine.scheduler.is_idle:
            engine.loop.step()
            for output in engine.scheduler.outputs.take().get(0, []):
                logprobs += [entry.logprob for entry in output.prompt_logprobs or []]
    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--docs", type=Path, help="read the pages here, and not from git's history")
    parser.add_argument("--skip-kv-cache", action="store_true")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = []
    for page in PAGES:
        name = f"{page}.md"
        text = (args.docs / name).read_text() if args.docs else released_text(f"docs/{name}")
        prompts.append(tokenizer.encode(text[:CHARACTERS]))
    exact = exact_logprobs(args.model, prompts)
    print(f"{len(exact):,} tokens, with a mean logprob of {fmean(exact):.3f}")
    for flags in WEIGHT_SETTINGS + ([] if args.skip_kv_cache else KV_SETTINGS):
        logprobs = engine_logprobs(args.model, prompts, Settings.model_validate(flags))
        errors = [after - before for before, after in zip(exact, logprobs, strict=True)]
        print(
            f"{flags or 'No flags'}: {fmean(map(abs, errors)):.3f} on average, "
            f"{max(map(abs, errors)):.2f} at worst; the mean moves by {fmean(errors):+.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
