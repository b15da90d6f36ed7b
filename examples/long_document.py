"""Asks two questions about a long generated document under a small budget, and checks both against stock."""

import random
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvoffload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET = "32MiB"
QUESTIONS = ["What is the name of the lighthouse keeper's cat?", "What colour is the harbour master's hat?"]
FACT = "The lighthouse keeper's cat is named Barnacle. The harbour master's hat is green."


def document(days: int = 200) -> str:
    """A harbour's log, with the facts that the questions ask for among its entries."""
    pick = random.Random(0).choice
    skies = ["clear", "overcast", "foggy", "stormy", "bright", "grey"]
    boats = ["ferry", "trawler", "barge", "schooner", "tug", "mail boat"]
    cargoes = ["timber", "salt", "herring", "coal", "wool", "apples", "slate"]
    entries = [
        f"Day {day}. The morning was {pick(skies)}. A {pick(boats)} came in with {pick(cargoes)} and left with "
        f"{pick(cargoes)}."
        for day in range(1, days + 1)
    ]
    entries[-days // 8] += f" {FACT}"
    return "\n".join(entries)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    # Without a GPU, what the budget cannot hold goes to the disk.
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        kvoffload.OffloadedCache(model, budget=BUDGET, offload_folder=folder) as cache,
    ):
        for question in QUESTIONS:
            messages = [{"role": "user", "content": f"{document()}\n\n{question}"}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(device)
            length, options = inputs["input_ids"].shape[1], {"max_new_tokens": 16, "do_sample": False}
            print(f"\nAfter {length:,} tokens: {question}")
            start = time.perf_counter()
            ours = kvoffload.generate(model, **inputs, cache=cache, **options)
            seconds, stats = time.perf_counter() - start, cache.stats()
            print(f"  {tokenizer.decode(ours[0, length:], skip_special_tokens=True)}")
            print(f"  kvoffload: {seconds:.1f} s, with {stats.reused_tokens:,} tokens reused")
            held, offloaded = sum(stats.device_bytes.values()) >> 20, (stats.host_bytes + stats.disk_bytes) >> 20
            print(f"             {held} MiB on the {device} under a budget of {BUDGET}, and {offloaded} MiB offloaded")
            start = time.perf_counter()
            stock = model.generate(**inputs, **options)
            if not torch.equal(ours, stock):
                raise SystemExit(f"Stock generate answered differently: {tokenizer.decode(stock[0, length:])}")
            print(f"  stock:     {time.perf_counter() - start:.1f} s, and the same {ours.shape[1] - length} tokens")


if __name__ == "__main__":
    main()
