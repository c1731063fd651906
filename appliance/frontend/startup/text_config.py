"""Reads the tokenizer, and chooses the templates and output parsers that go with it."""

import logging
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

from jinja2 import Environment, TemplateSyntaxError
from msgspec.structs import replace

from appliance.config.errors import StartError, first_line
from appliance.config.files import read_json, read_text
from appliance.config.flag_names import flag
from appliance.config.frontend import TextConfig
from appliance.config.media import MediaSpec
from appliance.config.settings import Settings
from appliance.frontend.inputs.templates import CHAT_TEMPLATES, COMPLETION_TEMPLATES
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.frontend.outputs.parsers import formats
from appliance.frontend.startup.call_format import format_that_reads, written_call
from appliance.models.files.hub import ModelFiles
from appliance.models.files.tokenizer import open_tokenizer
from appliance.web.errors import ApiError

log = logging.getLogger(__name__)
_UNREAD_CALLS = (
    "No parser reads the tool calls that this chat template writes. So tools are described in the "
    "system message in another format, which the model may not follow. If one of ours is the "
    "model's, name it with --tool-call-parser"
)


def read_tokenizer(
    model_files: ModelFiles,
    settings: Settings,
    media: MediaSpec | None = None,
    default_template: str = "",
) -> tuple[TextConfig, TextEncoder]:
    """The frontends' text config, and the tokenizer that was loaded to choose it."""
    folder = open_tokenizer(model_files, settings)
    encoder = TextEncoder(TextConfig(str(folder), settings.trust_remote_code))

    template_name = settings.chat_template
    template = encoder.chat_template.templates.get(template_name or "default")
    if not template_name:
        processor_template = folder / "chat_template.json"
        if (media or not template) and processor_template.exists():
            template = _read_template(processor_template)
        if not template:
            template_name = default_template
    turn_end = ""
    if template_name and not template:
        template, turn_end = _built_in_or_file(template_name)

    tool_template = template
    if not template_name:
        tool_template = encoder.chat_template.templates.get("tool_use") or template
    if tool_template and not _renders_tools(tool_template):
        tool_template = None

    placeholders = media.placeholders if media else {}
    try:
        encoder.chat_template.check_variables(settings.default_chat_template_kwargs)
    except ApiError as error:
        raise StartError(f"--default-chat-template-kwargs is refused: {error.message}") from None
    text = TextConfig(
        folder=str(folder),
        trust_remote_code=settings.trust_remote_code,
        chat_template=template,
        allow_special_tokens=settings.allow_special_tokens,
        turn_end=turn_end,
        tool_template=tool_template,
        reasoning_format=_reasoning_format(settings, template),
        fim_tokens=_fim_tokens(settings, encoder),
        placeholders=placeholders,
        default_variables=settings.default_chat_template_kwargs,
        content_parts=encoder.chat_template.content_parts(template, placeholders),
    )
    return _with_tool_format(text, settings, encoder), encoder


def check_tool_call_parser(settings: Settings) -> None:
    _flag_choice(settings, "tool_call_parser", formats.TOOL_FORMATS)


def check_reasoning_parser(settings: Settings) -> None:
    _reasoning_format(settings, template=None)


def _with_tool_format(text: TextConfig, settings: Settings, encoder: TextEncoder) -> TextConfig:
    """Where no format is known, the template gets no tools, and we describe them in Hermes's."""
    template = text.tool_template or text.chat_template or ""
    render = encoder.chat_template.with_config(text).try_rendering
    written = written_call(render, with_tools=bool(text.tool_template))
    name = _flag_choice(settings, "tool_call_parser", formats.TOOL_FORMATS)
    if not name and written:
        name = format_that_reads(written, likeliest=formats.detect_tools(template))
    elif not name and text.tool_template:
        name = formats.detect_tools(template)
    if not name:
        warning = _UNREAD_CALLS if written else ""
        if warning:
            log.warning("%s", warning)
        return replace(text, tool_template=None, tool_call_warning=warning)
    own_reasoning = formats.TOOL_FORMATS[name].reasoning_format
    reasoning_names = (
        key for key, each in formats.REASONING_FORMATS.items() if each is own_reasoning
    )
    return replace(
        text,
        tool_format=name,
        writes_calls=bool(written or (text.tool_template and "tool_calls" in template)),
        reasoning_format=next(reasoning_names, text.reasoning_format),
    )


def _built_in_or_file(name: str) -> tuple[str, str]:
    """A chat template that is not the tokenizer's, and the text that ends its turns, if known."""
    if name in CHAT_TEMPLATES:
        return CHAT_TEMPLATES[name]
    return _read_template(Path(name)), ""


def _reasoning_format(settings: Settings, template: str | None) -> str | None:
    name = _flag_choice(settings, "reasoning_parser", [*formats.REASONING_FORMATS, "none"])
    if name == "none":
        return None
    return name or formats.detect_reasoning(template or "")


def _fim_tokens(settings: Settings, encoder: TextEncoder) -> tuple[str, str, str] | None:
    """The fill-in-the-middle tokens: the flag's, or else the first set that the tokenizer has."""
    if name := _flag_choice(settings, "completion_template", COMPLETION_TEMPLATES):
        return COMPLETION_TEMPLATES[name]
    for tokens in COMPLETION_TEMPLATES.values():
        if all(encoder.id_of(token) is not None for token in tokens):
            return tokens
    return None


def _flag_choice(settings: Settings, name: str, choices: Collection[str]) -> str | None:
    """The checked value of the setting `name`, or None if it is to be detected."""
    value: str | None = getattr(settings, name)
    if value in (None, "auto"):
        return None
    if value not in choices:
        raise StartError(f"{flag(name)} is {value!r}: choose from {', '.join(sorted(choices))}")
    return value


def _renders_tools(template: str) -> bool:
    """Whether a template reads the variable `tools`, as opposed to an attribute of that name."""
    try:
        tokens = [(kind, text) for _, kind, text in Environment().lex(template)]
    except TemplateSyntaxError:  # Each chat request will report it.
        return False
    return any(
        token == ("name", "tools") and previous != ("operator", ".")
        for previous, token in pairwise(tokens)
    )


def _read_template(path: Path) -> str:
    if not path.expanduser().exists():
        raise StartError(
            f"--chat-template {path} is no file, and no built-in one: {', '.join(CHAT_TEMPLATES)}"
        )
    if path.suffix == ".json":
        template = read_json(path, "the --chat-template file").get("chat_template")
    else:
        template = read_text(path, "the --chat-template file")
    if not template or not isinstance(template, str):
        raise StartError(f"{path} holds no Jinja chat template: check --chat-template")
    try:
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(template)
    except TemplateSyntaxError as error:
        if "'generation'" not in str(error):  # A tag that `transformers` adds.
            raise StartError(f"{path} line {error.lineno}: {first_line(error)}") from None
    return template
