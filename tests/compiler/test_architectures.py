"""A sample of the sweep over all architectures of transformers."""

import random

import pytest

pytest.importorskip("transformers")

from tests.support import architectures
from tunekit.integrations.huggingface import backend, batching

pytestmark = pytest.mark.filterwarnings("ignore")

ONCE_WRONG = ["deepseek_v4", "videoprism_text_model", "gemma2+bidirectional", "mllama_text_model+cross", "bridgetower"]
SAMPLE = random.Random(0).sample(architectures.names(), 10)


@pytest.mark.parametrize("name", [*ONCE_WRONG, "roformer+decoder", "phi4_multimodal_vision", "doge", "moshi"])
def test_models_that_compute_with_their_masks_or_have_wrong_flags_match_eager(name):
    verdict, detail = architectures.compare(name)
    assert verdict in (architectures.MATCHES, architectures.OWN_ATTENTION), detail


@pytest.mark.parametrize("name", ["falcon", "gpt_neo", "sam_vision_model", *SAMPLE])
def test_an_architecture_matches_eager_or_is_refused(name):
    verdict, detail = architectures.compare(name)
    if verdict == architectures.NOT_RUN and name in SAMPLE:
        pytest.skip(detail)
    assert verdict not in (architectures.WRONG, architectures.CRASHES, architectures.NOT_RUN), detail


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("exaone4", "generate_batch"),
        ("phimoe+window", "generate_batch"),
        ("got_ocr2", "generate_batch"),  # only its image encoder has attention of its own
        ("doge", "generate_batch (refused)"),
        ("modernbert", "offsets"),
    ],
)
def test_requests_and_documents_that_share_a_row_match_eager(name, case):
    verdict, detail = architectures.compare(name)
    assert verdict == architectures.MATCHES and case in detail.split(", "), detail


@pytest.mark.parametrize(
    ("module", "function", "wrong", "case"),
    [
        (batching, "_layer_type", "full_attention", "generate_batch"),
        (backend, "within_documents", {"is_causal": True}, "offsets"),
    ],
)
def test_the_sweep_notices_a_lost_window_and_lost_offsets(monkeypatch, module, function, wrong, case):
    monkeypatch.setattr(module, function, lambda *_, **__: wrong)
    verdict, detail = architectures.compare("mistral")
    assert verdict == architectures.WRONG and detail.startswith(case)


def test_generate_batch_refuses_a_model_with_attention_of_its_own():
    assert architectures.compare("roformer+decoder")[1].endswith("generate_batch (refused)")


def test_the_sweep_notices_a_lost_padding_mask(monkeypatch):
    monkeypatch.setattr(backend, "arguments_of", lambda *_: {})
    verdict, detail = architectures.compare("bert")
    assert verdict == architectures.WRONG and detail.startswith("left")
