"""/v1/embeddings and /classify, and the experts in a completion."""

import base64
import io

import numpy as np
import pytest

from benchmarks.server_process import ServerProcess
from pagejax.models import load_model
from tests.models.reference import FIXTURES, POOLED_LENGTHS, TOKEN_IDS, write_with_head
from tests.support.servers import MAX_MODEL_LEN, NAN_TOKEN_ID, call
from tests.support.tiny import write_tiny_checkpoint

SMALL = ("--max_num_seqs=1", "--max_num_batched_tokens=16", "--num_pages=16")


def test_embeddings_through_openais_client(client, server, checkpoint):
    texts = ["Short", "A text that takes more than one step"]
    ids = [call(server, "/tokenize", {"prompt": text}).json["tokens"] for text in texts]
    hidden = load_model(checkpoint).final_hidden_states([each + [0] * (64 - len(each)) for each in ids])
    raw = np.array([row[len(each) - 1] for row, each in zip(np.asarray(hidden), ids, strict=True)])

    def check(expected, **fields):
        answer = client.embeddings.create(model="tiny", **fields)
        assert [each.index for each in answer.data] == list(range(len(expected)))
        np.testing.assert_allclose([each.embedding for each in answer.data], expected, rtol=0, atol=1e-4)
        return answer

    def unit(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    answer = check(unit(raw), input=texts)  # the client asks for base64
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, ids))
    check(unit(raw[:, :8]), input=ids, dimensions=8, encoding_format="float")
    cut = {"truncate_prompt_tokens": len(ids[0]), "truncation_side": "right", "use_activation": False}
    check(raw[:1], input=texts[0] + " and more", extra_body=cut)


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        ("/v1/embeddings", {"input": ""}, 400, "input"),
        ("/v1/embeddings", {"input": []}, 400, "input"),
        ("/v1/embeddings", {"input": [[1], [10**6]]}, 400, "input"),
        ("/v1/embeddings", {"input": [1] * (MAX_MODEL_LEN + 1)}, 400, "input"),
        ("/v1/embeddings", {"input": ["a"] * 10**4}, 400, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, 400, "dimensions"),
        ("/v1/embeddings", {"input": "a", "temperature": 1}, 400, "temperature"),
        ("/v1/embeddings", {"input": "a", "truncation_side": "left"}, 400, "truncation_side"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "model"),
        ("/v1/embeddings", {"input": [NAN_TOKEN_ID]}, 500, None),
        ("/classify", {"input": "a"}, 400, "model"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_name_the_field(server, path, body, status, field):
    response = call(server, path, body)
    assert (response.status, response.json["error"]["param"]) == (status, field)


@pytest.mark.slow
def test_a_classifier_gives_transformers_scores_and_no_text(tmp_path):
    with ServerProcess(str(write_with_head(tmp_path, "classifier")), *SMALL) as server:
        inputs = [TOKEN_IDS[:length].tolist() for length in POOLED_LENGTHS]
        data = call(server, "/classify", {"input": inputs}).json["data"]
        refused = call(server, "/v1/completions", {"prompt": "a"})
    with np.load(FIXTURES / "tiny_pooled.npz") as recorded:
        logits = recorded["classifier"]
    np.testing.assert_allclose([each["logits"] for each in data], logits, rtol=0, atol=1e-4)
    assert [each["label"] for each in data] == ["abc"[index] for index in logits.argmax(1)]
    assert [sum(each["probs"]) for each in data] == pytest.approx([1] * 3)
    assert refused.status == 400 and "/classify" in refused.json["error"]["message"]


@pytest.mark.slow
def test_a_choice_has_its_experts_as_a_numpy_file(tmp_path):
    folder = write_tiny_checkpoint(tmp_path, "qwen3_moe")
    body = {"prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    with ServerProcess(str(folder), *SMALL, "--enable_return_routed_experts") as server:
        choice = call(server, "/v1/completions", body).json["choices"][0]
        last_chunk = call(server, "/v1/completions", body | {"stream": True}).events[-1]
    experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    expected = load_model(folder).chosen_experts([[1, 2, 3, *choice["token_ids"][:-1]]])
    np.testing.assert_array_equal(experts, expected[0])
    assert last_chunk["choices"][0]["routed_experts"] == choice["routed_experts"]
