import pytest

from headrace.core.config.schema import Checkpoint
from headrace.core.hub import fetch_text_files
from headrace.core.text.codec import TextCodec
from support.models import SMALL


@pytest.fixture(scope="session")
def small_codec():
    return TextCodec(fetch_text_files(Checkpoint(source=SMALL)))
