"""Answers a question about a long generated document, and checks the answer against stock `generate`."""

import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvoffload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the name of the lighthouse keeper's cat?"
FACT = "The lighthouse keeper's cat is named Barnacle."


def document(days: int = 280) -> str:
    """A harbour's log, with the fact that the question asks for among its entries."""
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
    messages = [{"role": "user", "content": f"{document()}\n\n{QUESTION}"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(device)
    length = inputs["input_ids"].shape[1]
    print(f"Question, after {length:,} tokens: {QUESTION}")

    # On a GPU, a budget of a fifth of the KV sends the rest to the host kernel. A CPU uses that kernel anyway.
    options = {"budget": "64MiB", "decode": "host"} if device == "cuda" else {}
    with kvoffload.OffloadedCache(model, **options) as cache:
        ours = kvoffload.generate(model, **inputs, cache=cache, max_new_tokens=30, do_sample=False)
        print("Answer:", tokenizer.decode(ours[0, length:], skip_special_tokens=True))
        print("Cache:", cache.stats())

    stock = model.generate(**inputs, max_new_tokens=30, do_sample=False)
    if not torch.equal(ours, stock):
        raise SystemExit(f"Stock generate answered differently: {tokenizer.decode(stock[0, length:])}")
    print(f"All {ours.shape[1] - length} tokens equal stock generate's.")


if __name__ == "__main__":
    main()
