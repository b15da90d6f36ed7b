"""An eager prefill, then a compiled step that samples on the device, so that the host never waits for a token."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvoffload

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name).to(device)
cache = kvoffload.ResidentCache(model, max_cache_len=1024)


def next_token(ids: torch.Tensor) -> torch.Tensor:
    logits = model(ids, cache=cache, logits_to_keep=1).logits[:, -1].float()
    # The Gumbel trick samples without the checks that make `multinomial` wait for the device.
    return (logits / 0.7 - torch.empty_like(logits).exponential_().log()).argmax(dim=-1, keepdim=True)


step = torch.compile(next_token, mode="reduce-overhead", fullgraph=True)

with torch.no_grad():
    tokens = [tokenizer("The lighthouse keeper", return_tensors="pt").input_ids.to(device)]
    tokens.append(next_token(tokens[-1]))
    for _ in range(40):
        tokens.append(step(tokens[-1]).clone())  # The next replay overwrites a CUDA graph's output.

print(tokenizer.decode(torch.cat(tokens, dim=1)[0]))
