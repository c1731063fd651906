"""Reads the tokenizer, and chooses the templates and parsers that go with it."""

from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

from jinja2 import Environment, TemplateSyntaxError

from appliance.config.errors import StartError, first_line
from appliance.config.files import read_json, read_text
from appliance.config.frontend import TextConfig
from appliance.config.media import MediaSpec
from appliance.config.settings import Settings
from appliance.config.sources import flag
from appliance.frontend.inputs.templates import CHAT_TEMPLATES, COMPLETION_TEMPLATES
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.frontend.outputs.parsers import formats
from appliance.models.files.hub import ModelFiles, open_model
from appliance.models.files.tokenizer import VOCABULARIES, fetch_tokenizer


def read_tokenizer(
    model_files: ModelFiles, settings: Settings, media: MediaSpec | None = None
) -> tuple[TextConfig, TextEncoder]:
    files = model_files
    if settings.tokenizer_path and settings.tokenizer_path != settings.model_path:
        probes = ("tokenizer_config.json", "config.json", *VOCABULARIES)
        files = open_model(settings.tokenizer_path, None, settings.download_dir, probes)
    folder = files.folder
    if not fetch_tokenizer(files, settings.chat_template, settings.trust_remote_code):
        if files.is_unknown("tokenizer.json"):
            files.require("tokenizer.json")  # Names what keeps the Hub out of reach.
        raise StartError(
            f"{folder} has no tokenizer: pass --tokenizer-path or --skip-tokenizer-init"
        )
    encoder = TextEncoder(TextConfig(str(folder), settings.trust_remote_code))
    name = settings.chat_template
    template, turn_end = encoder.templates.get(name or "default"), ""
    if media and not name and (folder / "chat_template.json").exists():  # The processor's.
        template = _read_template(folder / "chat_template.json")
    name = name or (media.template if media and not template else None)
    if name and not template:
        template, turn_end = CHAT_TEMPLATES.get(name) or (_read_template(Path(name)), "")
    for_tools = (None if name else encoder.templates.get("tool_use")) or template or ""
    tools = _chosen(settings, "tool_call_parser", formats.TOOL_FORMATS)
    if not _takes_tools(for_tools) or not (tools := tools or formats.detect_tools(for_tools)):
        for_tools = ""
    thoughts = _chosen(settings, "reasoning_parser", [*formats.REASONING_FORMATS, "none"])
    filling = _chosen(settings, "completion_template", COMPLETION_TEMPLATES) or next(
        (n for n, marks in COMPLETION_TEMPLATES.items() if None not in map(encoder.id_of, marks)),
        None,
    )
    text = TextConfig(
        folder=str(folder),
        trust_remote_code=settings.trust_remote_code,
        chat_template=template,
        allow_special_tokens=settings.allow_special_tokens,
        turn_end=turn_end,
        tool_template=for_tools or None,
        tool_format=tools or "hermes",
        reasoning_format=None
        if thoughts == "none"
        else thoughts or formats.detect_reasoning(template or ""),
        filling=COMPLETION_TEMPLATES[filling] if filling else None,
        placeholders=media.placeholders if media else {},
        takes_parts=bool(media and template and encoder.takes_parts(template, media.placeholders)),
    )
    return text, encoder


def _chosen(settings: Settings, name: str, known: Collection[str]) -> str | None:
    given: str | None = getattr(settings, name)
    if given not in (None, "auto", *known):
        raise StartError(f"{flag(name)} is {given!r}: choose from {', '.join(sorted(known))}")
    return None if given == "auto" else given


def _takes_tools(template: str) -> bool:
    try:
        tokens = [token[1:] for token in Environment().lex(template)]
    except TemplateSyntaxError:  # Each chat request will say so.
        return False
    return any(b == ("name", "tools") and a != ("operator", ".") for a, b in pairwise(tokens))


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
