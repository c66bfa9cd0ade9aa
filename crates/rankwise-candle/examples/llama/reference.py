"""Prints the greedy tokens of transformers for each turn: reference.py MODEL COUNT PROMPT..."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, count, *prompts = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
messages: list[dict[str, str]] = []
for prompt in prompts:
    messages.append({"role": "user", "content": prompt})
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=int(count), do_sample=False)
    tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    answer = tokenizer.decode(tokens, skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
    print(tokens)
