"""Small checkpoints of Qwen3-VL and its successors, Gemma 3 and 4, and Mistral 3."""

import json

import transformers as hf

from tests.support.families import (
    GEMMA,
    GEMMA4_LARGE,
    GEMMA4_MOE,
    GEMMA4_SMALL,
    MINISTRAL3,
    QWEN_EXPERTS,
    edit_tensors,
)
from tests.support.hybrids import DELTA, NGRAMS, QWEN4, SHARED_EXPERTS
from tests.support.media import PARTS_TEMPLATE, TEXT, VISION, MediaModel
from tests.support.models import TOKENS, new_tokenizer, save_wrapped

THREE_LAYERS = {"num_hidden_layers": 3}
MROPE = {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [4, 3, 1]}}
PARTIAL_MROPE = THREE_LAYERS | {
    "rope_parameters": {
        "rope_theta": 100.0,
        "mrope_section": [2, 2, 2],
        "partial_rotary_factor": 0.5,
    }
}
SEES_AHEAD = {"use_bidirectional_attention": "vision"}


class VisionModel(MediaModel):
    """The ids of its `special_tokens` follow the tokenizer's own."""

    def __init__(self, folder, model_type, text):
        template = PARTS_TEMPLATE.replace("MARKS", repr(self.marks))
        self.tokenizer = new_tokenizer(template)
        self.tokenizer.add_tokens(self.special_tokens, special_tokens=True)

        self.model_type = model_type
        self.text = TEXT | text
        options, self.processor = self._describe()
        self.model = save_wrapped(folder, model_type, self.text, **options)
        self.tokenizer.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        self.sampled = len(hf.AutoTokenizer.from_pretrained(folder))

    def _tokenize(self, text, replacements):
        """Replaces each image's placeholder in the text, as the processors do."""
        first, *rest = text.split(self.placeholders["image"])
        text = first + "".join(a + b for a, b in zip(replacements, rest, strict=True))
        return self.tokenizer(text, return_tensors="pt")["input_ids"]


class Qwen3Vl(VisionModel):
    placeholders = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    special_tokens = [*placeholders.values(), "<|vision_start|>", "<|vision_end|>"]
    marks = {kind: f"<|vision_start|>{mark}<|vision_end|>" for kind, mark in placeholders.items()}

    def __init__(self, folder, model_type, text):
        super().__init__(folder, model_type, text)
        if model_type == "qwen3_vl_moe":
            edit_tensors(folder, self._transpose_experts)

    def inputs(self, text, items):
        """Qwen's video processor needs torchvision, so its text is made here."""
        inputs = self._qwen_inputs(text, items)
        inputs.pop("second_per_grid_ts", None)
        if "video_grid_thw" in inputs:
            ((num_times, rows, columns),) = inputs["video_grid_thw"].tolist()
            frame = f"<|vision_start|>{'<|video_pad|>' * (rows * columns // 4)}<|vision_end|>"
            rate = next(item[1] for item in items if isinstance(item, tuple))
            times = [(2 * index + 0.5) / rate for index in range(num_times)]
            video = "".join(f"<{time:.1f} seconds>{frame}" for time in times)
            images = ["<|image_pad|>" * (grid.prod() // 4) for grid in inputs["image_grid_thw"]]
            ids = self._tokenize(text.replace(self.marks["video"], video), images)
            inputs |= {
                "input_ids": ids,
                "mm_token_type_ids": (ids == TOKENS) + 2 * (ids == TOKENS + 1),
            }
        return inputs

    def _describe(self):
        vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 30, "num_heads": 2}
        vision |= {"patch_size": 4, "num_position_embeddings": 25}
        vision["out_hidden_size"] = self.text["hidden_size"]
        if "_vl" in self.model_type:
            vision["deepstack_visual_indexes"] = [0, 1]
        names = "image", "video", "vision_start", "vision_end"
        ids = {f"{name}_token_id": TOKENS + index for index, name in enumerate(names)}
        size = {"shortest_edge": 256, "longest_edge": 2560}
        processor = hf.Qwen2VLImageProcessorPil(patch_size=4, size=size)
        return ids | {"vision_config": vision, "tie_word_embeddings": False}, processor

    def _transpose_experts(self, tensors):
        """As they are published: [experts, inputs, outputs]."""
        for name, parameter in self.model.named_parameters():
            if ".experts." in name:
                assert name in tensors
                tensors[name] = parameter.data.mT


class Gemma3(VisionModel):
    placeholders = {"image": "<start_of_image>"}
    special_tokens = ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]

    def inputs(self, text, items):
        image = f"\n\n<start_of_image>{'<image_soft_token>' * 16}<end_of_image>\n\n"
        ids = self._tokenize(text, [image] * len(items))
        pixels = self.processor(items, return_tensors="pt")["pixel_values"]
        return {
            "input_ids": ids,
            "pixel_values": pixels,
            "token_type_ids": (ids == TOKENS + 2).long(),
        }

    def _describe(self):
        names = "boi", "eoi", "image"
        options = {f"{name}_token_index": TOKENS + index for index, name in enumerate(names)}
        options["vision_config"] = VISION | {"image_size": 48, "vision_use_head": False}
        processor = hf.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
        return options | {"mm_tokens_per_image": 16}, processor


class Gemma4(VisionModel):
    placeholders = {"image": "<|image|>"}
    special_tokens = ["<|image|>", "<|image>", "<image|>"]

    def __init__(self, folder, model_type, text):
        super().__init__(folder, model_type, text | {"pad_token_id": 0})
        if model_type == "gemma4_unified":
            path = folder / "preprocessor_config.json"
            path.write_text(
                json.dumps(
                    json.loads(path.read_text())
                    | {"image_processor_type": "Gemma4UnifiedImageProcessor"}
                )
            )

    def inputs(self, text, items):
        # The unified model's processor needs torchvision. It makes one patch of each pooled square.
        is_unified = self.model_type == "gemma4_unified"
        sizes = {"patch_size": 6, "pooling_kernel_size": 1} if is_unified else {}
        out = self.processor(items, return_tensors="pt", **sizes)
        counts = out.pop("num_soft_tokens_per_image")
        ids = self._tokenize(text, [f"<|image>{'<|image|>' * n}<image|>" for n in counts])
        return dict(out) | {"input_ids": ids, "mm_token_type_ids": (ids == TOKENS).long()}

    def _describe(self):
        vision = {"patch_size": 2, "mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 70}
        audio = {"audio_embed_dim": 8}
        if self.model_type == "gemma4":
            vision = VISION | {"patch_size": 2, "head_dim": 12, "num_key_value_heads": 2}
            vision |= {
                "position_embedding_size": 210,
                "use_clipped_linears": True,
                "standardize": True,
            }
            audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        ids = {"image_token_id": TOKENS, "video_token_id": TOKENS + 3, "audio_token_id": TOKENS + 4}
        processor = hf.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70)
        return ids | {"vision_config": vision, "audio_config": audio}, processor


class Mistral3(VisionModel):
    placeholders = {"image": "[IMG]"}
    special_tokens = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]

    def inputs(self, text, items):
        out = self.processor(items, patch_size=12, return_tensors="pt")
        images = [
            "[IMG_BREAK]".join(["[IMG]" * (width // 12)] * (height // 12)) + "[IMG_END]"
            for height, width in out["image_sizes"]
        ]
        return dict(out) | {"input_ids": self._tokenize(text, images)}

    def _describe(self):
        options = {"vision_config": VISION | {"image_size": 60, "head_dim": 12}}
        options |= {"image_token_index": TOKENS, "tie_word_embeddings": False}
        return options, hf.PixtralImageProcessorPil(size={"longest_edge": 60}, patch_size=6)


VISION_MODELS = {
    "qwen3 vl": (Qwen3Vl, "qwen3_vl", THREE_LAYERS | MROPE | {"head_dim": 16}),
    "qwen3 vl moe": (Qwen3Vl, "qwen3_vl_moe", MROPE | QWEN_EXPERTS),
    "qwen3.5": (Qwen3Vl, "qwen3_5", DELTA | PARTIAL_MROPE),
    "qwen3.5 moe": (Qwen3Vl, "qwen3_5_moe", DELTA | PARTIAL_MROPE | SHARED_EXPERTS),
    "qwen4 moe": (Qwen3Vl, "qwen4_moe", QWEN4 | NGRAMS | PARTIAL_MROPE | SHARED_EXPERTS),
    "gemma3": (
        Gemma3,
        "gemma3",
        GEMMA | {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gemma4 small": (Gemma4, "gemma4", GEMMA4_SMALL),
    "gemma4 moe": (Gemma4, "gemma4", GEMMA4_MOE | SEES_AHEAD),
    "gemma4 unified": (
        Gemma4,
        "gemma4_unified",
        GEMMA4_LARGE | SEES_AHEAD | {"sliding_window": 75},
    ),
    "mistral3": (Mistral3, "mistral3", MINISTRAL3 | {"model_type": "ministral3"}),
}


def media_model(folder, kind, text=()):
    """Saves any kind of multimodal model, and returns it."""
    if kind not in VISION_MODELS:
        return MediaModel(folder, kind, text)
    cls, model_type, own_text = VISION_MODELS[kind]
    return cls(folder, model_type, own_text | dict(text))
