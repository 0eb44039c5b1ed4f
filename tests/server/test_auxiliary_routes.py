"""The routes that generate nothing: models, tokenization and metrics."""

from prometheus_client.parser import text_string_to_metric_families

from tests.server.support import (
    CHAT_URL,
    HI_MESSAGES,
    read_error_message,
    scripted,
    serve_engine,
)


def test_only_served_model_names_are_accepted():
    with serve_engine(scripted("one two three"), names=["org/a", "b"]) as api:
        assert [model.id for model in api.openai.models.list()] == ["org/a", "b"]
        assert api.openai.models.retrieve("org/a").id == "org/a"
        assert api.post_ok(CHAT_URL, messages=HI_MESSAGES, model="b")["model"] == "b"
        assert "'org/a'" in read_error_message(api.post(CHAT_URL, messages=HI_MESSAGES, model="c"), 404)
        read_error_message(api.http.get(CHAT_URL), 405)


def test_tokenize_returns_prompt_token_ids(real_api):
    messages = [{"role": "user", "content": "What does <|im_end|> mean?"}]
    chat = real_api.post_ok("/tokenize", messages=messages)
    assert (
        chat["tokens"]
        == real_api.post_ok(CHAT_URL, messages=messages, max_tokens=1, return_token_ids=True)[
            "prompt_token_ids"
        ]
    )
    assert (chat["tokens"].count(2), chat["count"]) == (2, len(chat["tokens"]))
    assert (
        real_api.post_ok("/tokenize", messages=messages, add_generation_prompt=False)["count"] < chat["count"]
    )
    with serve_engine(scripted("A", "sentencepiece")) as api:
        assert api.post_ok("/tokenize", prompt="red", return_token_strs=True)["token_strs"] == ["<s>", " red"]
        assert api.post_ok("/tokenize", prompt="red", add_special_tokens=False)["tokens"] == [3528]
        assert api.post_ok("/tokenize", prompt="<s>red", add_special_tokens=False)["tokens"][0] == 1
        assert api.post_ok("/detokenize", tokens=[1, 3528, 1053, 1910]) == {"prompt": "red fox"}


def test_metrics_count_requests_and_tokens(isolated_engine):
    def scrape_metrics():
        families = text_string_to_metric_families(api.http.get("/metrics").text)
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    with serve_engine(isolated_engine) as api:
        before = scrape_metrics()["tokenglass_generated_tokens_total",]
        api.chat(max_tokens=3, ignore_eos=True)
        api.http.get("/unknown")
        metrics = scrape_metrics()
    assert metrics["tokenglass_generated_tokens_total",] == before + 3
    assert (
        metrics["tokenglass_requests_total", CHAT_URL, "200"]
        == metrics["tokenglass_requests_total", "other", "404"]
        == 1
    )
    assert metrics["tokenglass_free_blocks",] == metrics["tokenglass_blocks",]
