"""lm-eval detects the remote tokenizer, and scores and generates with it."""

import sys

from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

URL, MODEL = sys.argv[1:]
PROMPT = "The capital of France is"

model = LocalCompletionsAPI(base_url=f"{URL}/v1/completions", model=MODEL)
assert model.tokenizer_backend == "remote"
assert model.tokenizer.decode(model.tok_encode(PROMPT)) == PROMPT
assert model.tokenizer.encode("<|im_end|>") == [model.eot_token_id]
assert "<|im_start|>user\nHi" in model.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])

paris, rome = model.loglikelihood(
    [Instance("loglikelihood", {}, (PROMPT, city), 0) for city in (" Paris", " Rome")]
)
assert rome[0] < paris[0] < 0
assert (paris[1], rome[1]) == (True, False)  # whether it is the greedy continuation
(text,) = model.generate_until(
    [Instance("generate_until", {}, (PROMPT, {"until": ["."], "max_gen_toks": 4}), 0)]
)
assert text == " Paris"
