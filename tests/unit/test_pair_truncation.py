"""Truncation of a text, or of a query and a text, against the tokenizer's own."""

import shutil
from itertools import product

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from appliance.config.settings import Settings
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.frontend.startup.model import read_model


def test_truncation_keeps_the_tokens_that_the_tokenizers_own_keeps(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.post_processor = TemplateProcessing(
        single="<|bos|> $A <|end|>",
        pair="<|bos|> $A <|end|> $B:1 <|end|>:1",
        special_tokens=[(name, reference.token_to_id(name)) for name in ("<|bos|>", "<|end|>")],
    )
    reference.save(str(folder / "tokenizer.json"))
    encoder = TextEncoder(read_model(str(folder), Settings())[1])
    texts = ["#%" * count for count in (0, 1, 2, 6)]
    for query, length in product([None, "&", "&$&$", "&$" * 6], [5, 6, 9, 10, 40]):
        reference.enable_truncation(length)
        expected = [reference.encode(*([t] if query is None else [query, t])) for t in texts]
        assert encoder.encode_segments("input", texts, query, length) == [
            (each.ids, [*each.type_ids, 1].index(1), bool(each.overflowing)) for each in expected
        ]
