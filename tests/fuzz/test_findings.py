"""What the long runs have found."""

import io
import tracemalloc
import zipfile

import pytest

from admin.adapters.peft_config import AdapterError
from admin.adapters.sources import AdapterFetcher
from appliance.protocol.commands import RefusedError
from appliance.weight_sync.pickles import read_pickle
from tests.fuzz.targets import zip_seeds


@pytest.mark.parametrize("code", [b"r\0\0\0\1", b"p16777216\n", b"\x96\0\0\0\x10\0\0\0\0"])
def test_a_short_pickle_cannot_ask_for_much_memory(code):
    tracemalloc.start()
    try:
        with pytest.raises(RefusedError, match="cannot be used"):
            read_pickle(b"\x80\x04]" + code + b".", None)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("whole", [*zip_seeds()], ids=["deflate", "bzip2", "lzma"])
def test_a_damaged_zip_is_bad_input(whole, tmp_path):
    first = zipfile.ZipFile(io.BytesIO(whole)).infolist()[0]
    start = 30 + len(first.filename)
    corrupt = whole[: start + 4] + b"\xff" * 2 + whole[start + 6 :]
    for damaged in whole[10:], corrupt:
        with pytest.raises(AdapterError, match="cannot be read"):
            AdapterFetcher(tmp_path, 1 << 20).from_uploads([("a.zip", io.BytesIO(damaged))])
