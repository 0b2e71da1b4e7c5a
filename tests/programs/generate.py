"""Greedy, beam and sampled generation, with a decoder and with an encoder-decoder."""

import torch
from common import SECOND, show, tiny_gpt2
from transformers import T5Config, T5ForConditionalGeneration

config = T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
prompts = torch.randint(2, 40, (2, 4)).to(SECOND)
for model in (tiny_gpt2(), T5ForConditionalGeneration(config)):
    model.to(SECOND).eval()
    options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": 5}
    show(model.generate(prompts, **options), model.generate(prompts, num_beams=3, no_repeat_ngram_size=2, **options))
    assert model.generate(prompts, do_sample=True, top_p=0.9, **options).device == SECOND
