"""The prompt of Qwen3-Reranker, which scores a document by the odds of answering "yes"."""

from appliance.frontend.inputs.tokenizer import Segments, TextEncoder
from appliance.protocol.request import NO_SECOND_SEGMENT

# The model was trained on these words.
_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def rerank_prompts(
    encoder: TextEncoder,
    field: str,
    documents: list[str],
    *,
    query: str,
    instruction: str | None,
    truncate_to: int | None,
) -> list[Segments]:
    """A prompt for each document. Truncation keeps the opening and the closing."""
    opening, closing = encoder.encode([_OPENING, _CLOSING], add_special=False)
    head = f"<Instruct>: {instruction or _DEFAULT_INSTRUCTION}\n<Query>: {query}\n<Document>: "
    texts = [head + document for document in documents]
    room = truncate_to and max(truncate_to - len(opening) - len(closing), 1)
    if room:
        texts = [encoder.leading(text, room) for text in texts]
    return [
        Segments(
            ids=opening + ids[:room] + closing,
            second_start=NO_SECOND_SEGMENT,
            is_truncated=bool(room and len(ids) > room),
        )
        for ids in encoder.encode_as_text(field, texts)
    ]
