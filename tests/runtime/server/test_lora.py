import json

import pytest

from pagejax.models import load_model, save_lora
from tests.support.adapters import with_random_lora
from tests.support.engines import dense_logits
from tests.support.servers import call

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.mark.slow
def test_each_adapter_is_a_model_in_every_protocol(start_server, checkpoint, tmp_path):
    base = load_model(checkpoint)
    models = {"tiny": base, "x": with_random_lora(base, 0), "org/y": with_random_lora(base, 1)}
    for name in ("x", "org/y"):
        save_lora(models[name], tmp_path / name)
    as_json = json.dumps({"name": "org/y", "path": f"{tmp_path}/org/y", "base_model_name": "parent"})
    flags = ("--served-model-name=tiny", "--enable-lora", "--lora-modules", f"x={tmp_path}/x", as_json)
    with start_server(*flags, "--data_parallel_size=1") as server:
        cards = [(card["id"], card["parent"]) for card in call(server, "/v1/models").json["data"]]
        assert cards == [("tiny", None), ("x", "tiny"), ("org/y", "parent")]
        assert call(server, "/v1/models/org/y").json["root"] == f"{tmp_path}/org/y"
        assert call(server, "/v1/completions", {"model": "z", "prompt": "a"}).status == 404

        texts = set()
        for name, model in models.items():
            ids = call(server, "/tokenize", {"model": name, "messages": CHAT}).json["tokens"]
            own = {"model": name, "temperature": 0}
            body = own | {"prompt": ids, "max_tokens": 16, "return_token_ids": True}
            completion = call(server, "/v1/completions", body).json
            new = completion["choices"][0]["token_ids"]
            assert new == dense_logits(model, ids + new)[len(ids) - 1 : -1].argmax(-1).tolist()
            chat = call(server, "/v1/chat/completions", own | {"messages": CHAT, "max_tokens": 16}).json
            message = call(server, "/v1/messages", own | {"messages": CHAT, "max_tokens": 16}).json
            response = call(server, "/v1/responses", own | {"input": CHAT, "max_output_tokens": 16}).json
            assert {answer["model"] for answer in (completion, chat, message, response)} == {name}
            text = completion["choices"][0]["text"]
            assert chat["choices"][0]["message"]["content"] == message["content"][0]["text"] == text
            assert response["output"][0]["content"][0]["text"] == text
            texts.add(text)
        assert len(texts) == 3
        assert "Compiling" not in server.log.partition("Serving tiny")[2]
