"""The parsers that we wrote, each with seeds. A target raises only if its parser is wrong."""

import io
import json
import pickle
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import torch
from PIL import Image

from admin.adapters.peft_config import AdapterError, read_config
from admin.adapters.sources import AdapterFetcher
from admin.batches.lines import BadFileError, read_requests
from appliance.access.journal import read_segment
from appliance.config.errors import StartError
from appliance.config.sources import read_settings
from appliance.frontend.inputs.constraints.schemas import checked_schema
from appliance.frontend.inputs.constraints.tags import SCALAR_TYPES, schema_grammar
from appliance.frontend.inputs.media.decoding import DecodeBudget, MediaError, decode_image
from appliance.frontend.outputs.detokenizer import TextOptions, TextStream
from appliance.frontend.outputs.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from appliance.frontend.outputs.parsers.message import MessageParser, ParserConfig
from appliance.frontend.outputs.parsers.parts import ParsedMessage
from appliance.frontend.outputs.parsers.tools import Tool, Toolset
from appliance.frontend.outputs.stop_patterns import StopPatterns
from appliance.grammar.characters import json_pattern
from appliance.grammar.patterns import translate_pattern, translate_search_pattern
from appliance.protocol.commands import RefusedError
from appliance.web.errors import ApiError
from appliance.weight_sync.pickles import read_pickle

URL = "/v1/completions"
CALLS = sorted(TOOL_FORMATS)
REASONING = [None, *sorted(REASONING_FORMATS)]
SCHEMA = {
    "type": "object",
    "properties": {
        "s": {"type": "string", "pattern": "^a+$", "minLength": 1, "maxLength": 9},
        "n": {"type": ["integer", "null"], "minimum": 1, "exclusiveMaximum": 9, "multipleOf": 2},
        "l": {"type": "array", "items": {"$ref": "#/$defs/d"}, "prefixItems": [{}], "minItems": 1},
        "o": {"oneOf": [{"const": 1}, {"allOf": [{"type": "string"}, {"format": "date"}]}]},
    },
    "required": ["s"],
    "additionalProperties": False,
    "$defs": {"d": {"anyOf": [{"enum": [1.5, "x"]}, {"type": "number", "maximum": 1e3}]}},
}
TOOLS = Toolset({"f": Tool("f", SCHEMA)})
PATTERNS = rb"^(?:a|b{2,5})+[^\d\s-]*\.\w?$", rb'(?i)(?<name>["\\\n]|\xe9){1,}?'


class Bytes:
    """A vocabulary with a token for each byte."""

    special_ids = frozenset()

    def bytes_of(self, token):
        return bytes([token])


def text_of(data):
    return data.decode(errors="replace")


def reply(data):
    """Any cut gives what the whole gives, and a whole call's arguments are an object."""
    tool_index, reasoning_index, step = data[:3].ljust(3)
    text = text_of(data[3:])
    known = REASONING_FORMATS.get(REASONING[reasoning_index % len(REASONING)])
    parser_config = ParserConfig(
        reasoning_format=known,
        start="inside" if known and known.starts_inside else "before",
        tool_format=TOOL_FORMATS[CALLS[tool_index % len(CALLS)]],
        toolset=TOOLS,
    )
    whole, cut = MessageParser(parser_config), MessageParser(parser_config)
    for end in range(0, len(text), step % 7 + 1):
        cut.advance(text[:end], is_final=False)
    for parser in whole, cut:
        parser.advance(text, is_final=True)
    message = ParsedMessage.from_parts(whole.parts)
    assert (ParsedMessage.from_parts(cut.parts), cut.called_tools) == (message, whole.called_tools)
    for part in message.text, *(arguments for _, arguments in message.calls):
        part.encode()  # A lone surrogate could not be sent.


def reply_seeds():
    calls = [("f", {"s": 'a"\\\né', "n": 2, "l": [1.5, {"k": None}], "o": True})]
    for index, name in enumerate(CALLS):
        for syntax in TOOL_FORMATS[name].syntaxes:
            yield bytes([index, 0, 0]) + syntax.format_calls(calls).encode()
    for index, name in enumerate(REASONING[1:], 1):
        known = REASONING_FORMATS[name]
        yield bytes([0, index, 0]) + f"{known.opening}hm{known.closing}Yes".encode()


def text_stream(data):
    *stops, body = data.split(b"|")
    stops = tuple(sorted(filter(None, map(text_of, stops))))
    stream = TextStream(Bytes(), TextOptions(stops))
    for token in body:
        stream.push(token)
        if stream.matched_stop is not None:
            break
    stream.close()
    whole = text_of(body)
    if stream.matched_stop is None:
        assert stream.text == whole
        # A character that was cut off shows only at the end, where it stops nothing.
        assert not any(stop in whole[:-1] for stop in stops)
    else:
        assert whole.startswith(stream.text + stream.matched_stop)
        assert not any(stop in stream.text for stop in stops)


def stop_pattern(data):
    try:
        patterns = StopPatterns([text_of(data)])
    except ValueError:
        return
    stream = TextStream(Bytes(), TextOptions(patterns=patterns))
    for token in "aab é1.".encode():
        if stream.matched_stop is None:
            stream.push(token)
    stream.close()
    assert "aab é1.".startswith(stream.text)


def pattern(data):
    for translate in (
        translate_pattern,
        lambda source: translate_search_pattern(source, json_pattern),
    ):
        try:
            translated = translate(text_of(data))
        except ValueError:
            continue
        translated.encode()
        assert translated.count("(") == translated.count(")")  # Literal ones are escaped.


def schema(data):
    try:
        given = json.loads(text_of(data))
        json.dumps(given, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return
    with suppress(ApiError):
        json.dumps(schema_grammar("schema", given).tag, allow_nan=False)
        if isinstance(given, dict):
            member = Tool("f", checked_schema(given)).schemas.member("s")
            assert member.types | member.item(0).types <= {*SCALAR_TYPES, "array", "object"}


def on_disk(read):
    def target(data):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "input")
            path.write_bytes(data)
            read(path)

    return target


def batch(path):
    with suppress(BadFileError):
        for row in read_requests(path, URL):
            assert isinstance(json.loads(row["data"]), dict)


def journal(path):
    assert read_segment(path, 0)[1] == path.read_bytes().rfind(b"\n") + 1


def adapter_config(path):
    with suppress(AdapterError):
        read_config(path)


def adapter_zip(path):
    with suppress(AdapterError), path.open("rb") as file:
        AdapterFetcher(path.parent, 1 << 20).from_uploads([("a.zip", file)])


def zip_seeds():
    for method in zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", method) as archive:
            for name in "adapter_config.json", "adapter_model.safetensors":
                with archive.open(f"a/{name}", "w") as member:
                    member.write(b"{}" * 9)
        yield buffer.getvalue()


def config_file(path):
    if b"file" not in path.read_bytes().lower().replace(b"\0", b""):  # It would name others.
        with suppress(StartError):
            read_settings(["--config", str(path), "--env-file", "/dev/null"], {})


def image(data):
    with suppress(MediaError), warnings.catch_warnings(action="ignore"):
        assert decode_image(data, DecodeBudget()).mode == "RGB"


def image_seeds():
    for kind in "PNG", "JPEG", "GIF", "WEBP":
        buffer = io.BytesIO()
        Image.new("RGB", (3, 2)).save(buffer, kind)
        yield buffer.getvalue()


def handles(data):
    with suppress(RefusedError):
        read_pickle(data, lambda handle: torch.zeros(4))


def handle_seeds():
    fields = (
        "T",
        (4,),
        (1,),
        0,
        "S",
        torch.float32,
        0,
        b"",
        16,
        0,
        False,
        b"/torch_1_2_0",
        0,
        b"",
        0,
    )
    call = b"ctorch.multiprocessing.reductions\nrebuild_cuda_tensor\n"
    yield b"\x80\x04](Va\n" + call + pickle.dumps(fields, 3)[2:-1] + b"Rta."
    yield pickle.dumps({"metadata": [], "flattened_tensor": print})


ROW = json.dumps({"custom_id": "é", "method": "POST", "url": URL, "body": {"prompt": [1, 2.5]}})
USAGE = b'{"type":"usage","time":1,"key_id":"k","tenant":"t","model":"m","prompt_tokens":1}\n'
PEFT = b'{"peft_type":"LORA","r":8,"target_modules":["q"],"rank_pattern":{"a.*":2},"bias":"none"}'
YAML = b"port: 1\ndtype: auto\nlora-paths: [a=b]\npage_size: 2\njson_model_override_args: {a: 1}\n"
TARGETS = {
    "reply": (reply, reply_seeds()),
    "text_stream": (text_stream, ["ab|東京|xa東東京ab".encode()]),
    "stop_pattern": (stop_pattern, PATTERNS),
    "pattern": (pattern, PATTERNS),
    "schema": (schema, [json.dumps(s).encode() for s in (SCHEMA, *SCHEMA["properties"].values())]),
    "batch": (on_disk(batch), [f"{ROW}\n[]".encode(code) for code in ("utf-8", "utf-16")]),
    "journal": (on_disk(journal), [USAGE]),
    "adapter_config": (on_disk(adapter_config), [PEFT]),
    "adapter_zip": (on_disk(adapter_zip), zip_seeds()),
    "config_file": (on_disk(config_file), [YAML]),
    "image": (image, image_seeds()),
    "pickle": (handles, handle_seeds()),
}
