"""Settings and fixtures that all tests share."""

import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.

pytest.register_assert_rewrite("tests.support")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks all of torch and transformers.


@pytest.fixture(scope="session", autouse=True)
def one_survey_for_each_config():
    """Each survey of a model for the Transformers backend imports torch in a new process."""
    from appliance.models.files import backend_survey, model_info

    specs = {}

    def survey_once(config):
        text = config.to_json_string(use_diff=False)
        if text not in specs:
            specs[text] = backend_survey.survey_backend(config)
        return specs[text]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_info, "survey_backend", survey_once)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a small random Llama, its tokenizer and a chat template."""
    from tests.support.models import save_model

    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """A tiny model whose context is long enough for a request that outlasts any test."""
    from tests.support.models import save_model

    return save_model(tmp_path_factory.mktemp("endless"), max_position_embeddings=200_000)


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import Postgres

    with Postgres() as server:
        yield server
