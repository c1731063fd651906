"""Media files, small checkpoints that take them, and `transformers` as the reference."""

import json
from base64 import b64encode
from copy import deepcopy
from io import BytesIO

import av
import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from appliance.config.settings import Settings
from appliance.frontend.inputs.media.decoding import DecodeBudget
from appliance.frontend.inputs.media.placeholders import expand_placeholders
from appliance.frontend.inputs.media.processors import new_processor
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.frontend.startup.model import read_model
from tests.support.engine import ask
from tests.support.models import BOS, END, ROWS, TOKENS, new_tokenizer, randomize

TEXT = {
    "vocab_size": ROWS,
    "hidden_size": 64,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": END,
    "pad_token_id": None,
}
VISION = {
    "hidden_size": 24,
    "intermediate_size": 30,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 24,
    "patch_size": 6,
}
GRIDS = [[24, 48], [48, 24], [48, 48], [72, 24]]
PARTS_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '(' + MARKS[p.type] + ')' }}{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
KINDS = [
    *("llava", "llava next", "smolvlm", "smolvlm2", "qwen vl", "qwen audio"),
    *("original llava", "original llava with tiles", "yi-vl"),
]


def random_image(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BILINEAR)


def image_file(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:application/octet-stream;base64,{b64encode(data).decode()}"


def video_file(frames, rate, kind="mov", codec="png", pixels="rgb24"):
    file = BytesIO()
    with av.open(file, "w", kind) as container:
        stream = container.add_stream(codec, rate)
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, pixels
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def tone(seconds, rate=16_000, pitch=440):
    times = np.arange(int(seconds * rate)) / rate
    return (np.sin(2 * np.pi * pitch * times * (1 + times)) / 2).astype(np.float32)


def audio_file(samples, rate=16_000, kind="wav", codec="pcm_f32le", channels=1):
    layout = ["mono", "stereo"][channels - 1]
    file = BytesIO()
    with av.open(file, "w", kind) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (channels, 1)), "fltp", layout)
        frame.sample_rate = rate
        for each in frame, None:
            container.mux(stream.encode(each))
    return file.getvalue()


class MediaModel:
    """A small multimodal checkpoint, which is saved to `folder`, and its reference model."""

    def __init__(self, folder, kind, text=()):
        torch.manual_seed(0)
        self.kind = kind
        self.is_original = kind.startswith(("original", "yi"))  # In the original LLaVA's layout.
        self.placeholders = {
            "qwen vl": {"image": "<|image_pad|>", "video": "<|video_pad|>"},
            "qwen audio": {"audio": "<|AUDIO|>"},
            "yi-vl": {"image": "<image_placeholder>"},
        }.get(kind, {"image": "<image>"})
        template = PARTS_TEMPLATE.replace("MARKS", repr(self.placeholders))
        self.tokenizer = new_tokenizer(None if self.is_original else template)
        if self.is_original:  # Their tokenizers do not know the placeholder.
            self.tokenizer.save_pretrained(folder)
        special_tokens = list(self.placeholders.values())
        if "smol" in kind:
            special_tokens += [f"<row_{row}_col_{column}>" for row in "123" for column in "123"]
            special_tokens += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        self.tokenizer.add_tokens(special_tokens, special_tokens=True)
        self.sampled = TOKENS if self.is_original else len(self.tokenizer)
        self.text = TEXT | dict(text)
        config, self.processor = self._describe()
        auto = hf.AutoModelForSeq2SeqLM if "audio" in kind else hf.AutoModelForImageTextToText
        self.model = randomize(auto.from_config(config)).eval()
        if self.is_original:
            self._save_original(folder)
        else:
            for part in self.model, self.tokenizer, self.processor:
                part.save_pretrained(folder)

    def inputs(self, text, items):
        """Runs the processor of `transformers` on images, (frames, rate) pairs or samples."""
        if self.kind == "qwen vl":
            return self._qwen_inputs(text, items)
        if self.kind == "qwen audio":
            full_processor = hf.Qwen2AudioProcessor(self.processor, self.tokenizer)
            return dict(
                full_processor(text=text, audio=items, sampling_rate=16_000, return_tensors="pt")
            )
        if "smol" in self.kind:
            full_processor = hf.Idefics3Processor(self.processor, self.tokenizer, image_seq_len=4)
        else:
            if self.kind in ("original llava", "yi-vl"):
                items = [self._padded(item) for item in items]
            cls = hf.LlavaNextProcessor if self._is_tiled else hf.LlavaProcessor
            full_processor = cls(
                *(self.processor, self.tokenizer, 6, "default"),
                image_token=self.placeholders["image"],
                num_additional_image_tokens=1,
            )
        return dict(full_processor(text=text, images=items, return_tensors="pt"))

    @torch.no_grad()
    def logits(self, inputs, more):
        """Returns the logits that predict each of the tokens `more`, which follow the prompt."""
        ids = torch.cat([inputs["input_ids"], torch.tensor([more[:-1]]).long()], 1)
        given = inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for key in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
            given[key] = nn.functional.pad(inputs[key], (0, len(more) - 1))
        return self.model(**given, use_cache=False).logits[0, -len(more) :]

    @property
    def marks(self):
        """What the chat template writes for an item."""
        return self.placeholders

    @property
    def _is_tiled(self):
        return self.kind.endswith(("next", "tiles"))

    def _describe(self):
        text = deepcopy(self.text)
        vision = dict(VISION)
        if self.kind == "qwen audio":
            audio = {"d_model": 24, "encoder_layers": 2, "encoder_attention_heads": 2}
            audio |= {"encoder_ffn_dim": 30, "num_mel_bins": 20, "max_source_positions": 100}
            config = hf.Qwen2AudioConfig(
                audio_config=audio, text_config=text, audio_token_index=TOKENS
            )
            return config, hf.WhisperFeatureExtractor(feature_size=20, chunk_length=2)
        if self.kind == "qwen vl":
            pairs = text["hidden_size"] // 8
            sections = [pairs // 4, 3 * pairs // 8, 3 * pairs // 8]
            text["rope_parameters"] = {"rope_theta": 100.0, "mrope_section": sections}
            vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 30, "num_heads": 2}
            vision |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
            vision |= {"out_hidden_size": text["hidden_size"], "tokens_per_second": 3}
            ids = {"image_token_id": TOKENS, "video_token_id": TOKENS + 1}
            size = {"shortest_edge": 256, "longest_edge": 2560}
            config = hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids)
            return config, hf.Qwen2VLImageProcessorPil(patch_size=4, size=size)
        text["model_type"] = "llama"
        if "smol" in self.kind:
            cls = hf.SmolVLMConfig if self.kind == "smolvlm2" else hf.Idefics3Config
            config = cls(
                text_config=text, vision_config=vision, image_token_id=TOKENS, pad_token_id=0
            )
            sizes = {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}}
            return config, hf.Idefics3ImageProcessorPil(**sizes)
        parts = {"text_config": text, "vision_config": hf.CLIPVisionConfig(**vision)}
        sizes = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}
        if self._is_tiled:
            config = hf.LlavaNextConfig(
                **parts, image_token_index=TOKENS, image_grid_pinpoints=GRIDS
            )
            return config, hf.LlavaNextImageProcessorPil(**sizes, image_grid_pinpoints=GRIDS)
        return hf.LlavaConfig(**parts, image_token_index=TOKENS), hf.CLIPImageProcessorPil(**sizes)

    def _padded(self, image):
        side = max(image.size)
        mean = tuple(int(255 * x) for x in self.processor.image_mean)
        square = Image.new("RGB", (side, side), mean)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def _save_original(self, folder):
        """Saves the original layout. Yi-VL's projector has a layer norm after each layer."""
        inner = self.model.model
        tower = folder / "vit"
        first = inner.multi_modal_projector.linear_1
        second = inner.multi_modal_projector.linear_2
        layers = [first, nn.GELU(), second]
        if self.kind == "yi-vl":
            norms = [randomize(nn.LayerNorm(second.out_features)) for _ in range(2)]
            layers = [first, norms[0], nn.GELU(), second, norms[1]]
        inner.multi_modal_projector = nn.Sequential(*layers)
        vision_tensors = {
            f"vision_model.{name.removeprefix('vision_model.')}": tensor
            for name, tensor in inner.vision_tower.state_dict().items()
        }
        tensors = inner.language_model.state_dict(prefix="model.")
        tensors |= inner.multi_modal_projector.state_dict(prefix="model.mm_projector.")
        tensors["lm_head.weight"] = self.model.lm_head.weight.data
        hf.CLIPConfig(vision_config=dict(VISION)).save_pretrained(tower)
        sizes = {"size": self.processor.size, "crop_size": self.processor.crop_size}
        hf.CLIPImageProcessorPil(**sizes).save_pretrained(tower)
        config = self.text | {"architectures": ["LlavaLlamaForCausalLM"], "model_type": "llava"}
        config |= {"mm_vision_tower": "./vit", "image_aspect_ratio": "pad"}
        config["mm_projector_type"] = "mlp2x_gelu_Norm" if self.kind == "yi-vl" else "mlp2x_gelu"
        if self._is_tiled:
            config |= {"image_aspect_ratio": "anyres", "image_grid_pinpoints": GRIDS}
            config["mm_patch_merge_type"] = "spatial_unpad"
            tensors["model.image_newline"] = inner.image_newline.data
        if self.kind == "original llava":  # It leaves the tower to a checkpoint of its own.
            torch.save(
                vision_tensors | {"logit_scale": torch.ones(())}, tower / "pytorch_model.bin"
            )
        else:
            tensors |= {
                f"model.vision_tower.vision_tower.{k}": v for k, v in vision_tensors.items()
            }
        save_file(dict(tensors), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))

    def _qwen_inputs(self, text, items):
        """Qwen's video processor needs torchvision, so frames go through its image processor."""
        inputs = {}
        counts = {"image": [], "video": []}
        for item in items:
            kind = "video" if isinstance(item, tuple) else "image"
            out = self.processor(item[0] if kind == "video" else item, return_tensors="pt")
            pixels = out["pixel_values"]
            grid = out["image_grid_thw"][:1]
            if kind == "video":
                grid[0, 0] = len(item[0]) // 2
                stills = pixels.view(grid[0, 0], 2, -1, 3, 2, 16)[..., 0, :]
                pixels = stills.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1)
                inputs.setdefault("second_per_grid_ts", []).append(torch.tensor([2 / item[1]]))
            pixels_key = "pixel_values_videos" if kind == "video" else "pixel_values"
            inputs.setdefault(pixels_key, []).append(pixels)
            inputs.setdefault(f"{kind}_grid_thw", []).append(grid)
            counts[kind].append(len(pixels) // 4)
        for kind, placeholder in self.placeholders.items():
            first, *rest = text.split(placeholder)
            text = first + "".join(
                placeholder * n + r for n, r in zip(counts[kind], rest, strict=True)
            )
        ids = self.tokenizer(text, return_tensors="pt")["input_ids"]
        kinds = torch.zeros_like(ids)
        kinds[ids == TOKENS] = 1  # Image.
        kinds[ids == TOKENS + 1] = 2  # Video.
        return {k: torch.cat(v) for k, v in inputs.items()} | {
            "input_ids": ids,
            "mm_token_type_ids": kinds,
        }


def prompts(model):
    """Yields texts with their items. The second differs from the first only in its last item."""
    if "audio" in model.placeholders:
        items = [tone(0.73), tone(2), tone(2, pitch=300)]
    else:
        items = [random_image(70, 31), random_image(33, 58, 1), random_image(33, 58, 2)]
    placeholder = next(iter(model.placeholders.values()))
    text = f"The quick {placeholder} brown fox jumps{placeholder} over the dog"
    yield from [(text, items[:2]), (text, items[::2]), (text, items[:2])]
    if "video" in model.placeholders:
        frames = [random_image(40, 24, seed) for seed in range(6)]
        yield f"A {model.marks['video']} and {placeholder}?", [(frames, 2), items[0]]


def as_file(item):
    if isinstance(item, tuple):
        return "video", video_file(*item)
    return ("image", image_file(item)) if hasattr(item, "mode") else ("audio", audio_file(item))


def media_requests(folder, model, cases=None):
    """Yields an engine request for each of `cases` or `prompts`, as the frontend makes it."""
    info, text = read_model(str(folder), Settings())
    processor = new_processor(info)
    encoder = TextEncoder(text)
    for prompt, items in cases or prompts(model):
        prepared = [processor.process(*as_file(item), DecodeBudget()) for item in items]
        filled = expand_placeholders(
            "text", encoder.encode([prompt])[0], prepared, encoder, info.spec.vocab_size
        )
        fillers = {filled.tokens[item.spans[0][0]] for item in filled.media} - {0}
        banned = {"logit_bias": dict.fromkeys({*encoder.placeholders.values(), *fillers}, -1e4)}
        yield ask(filled.tokens, 8, **banned) | {
            "media": filled.media,
            "mrope_deltas": filled.mrope_deltas,
        }
