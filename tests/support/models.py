"""Small random checkpoints, and `transformers` as the reference."""

from copy import deepcopy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, START, END = 0, 1, 2
TOKENS, ROWS, CONTEXT = 360, 384, 512  # The last rows of the embedding table have no token.
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the dog wakes up and runs.",
    "A user asks a question and the assistant answers it; the system sets the rules.",
    "Größe, naïveté, 東京 and 🙂 are written with more than one byte each.",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ opening }}{% endif %}"
)
SHAPE = {
    "vocab_size": ROWS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": BOS,
    "eos_token_id": END,
}


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=["<|bos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)]
    )
    return tokenizer


def save_model(
    folder,
    kind="llama",
    shard_size="1GB",
    dtype=torch.float32,
    auto=AutoModelForCausalLM,
    is_stacked=False,
    adjust=lambda model: None,
    **changes,
):
    torch.manual_seed(0)
    model = auto.from_config(AutoConfig.for_model(kind, **deepcopy(SHAPE | changes)))
    adjust(randomize(model))
    model.to(dtype).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=not is_stacked
    )
    new_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def randomize(model):
    """Gives every parameter values that matter, as the usual flat logits and zero biases do not."""
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2:
            inputs = parameter.shape[-1] if parameter.ndim == 3 else parameter[0].numel()
            parameter.normal_(0, 1.5 / inputs**0.5)
        else:
            parameter.normal_(1 if "norm" in name.lower() or name.endswith("scale") else 0, 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0, 0.2)
        elif name.endswith(("layer_scalar", "std_scale", "std_bias")):
            buffer.uniform_(0.6, 1.2)
        elif name.endswith(("put_min", "put_max")):  # Where Gemma 4's tower clips.
            buffer.uniform_(1.5, 2.5).mul_(-1 if name.endswith("min") else 1)
    return model


def save_wrapped(folder, kind, text, **options):
    """Saves a multimodal model around the text model of this config, and returns it."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=deepcopy(SHAPE | text), **deepcopy(options))
    model = AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    randomize(model).save_pretrained(folder)
    new_tokenizer().save_pretrained(folder)
    return model.eval()


def new_tokenizer(template=TEMPLATE):
    return PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(),
        bos_token="<|bos|>",
        eos_token="<|end|>",
        chat_template=template,
    )


class Reference:
    """A checkpoint as `transformers` runs it."""

    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        # Only eager attention applies a soft cap.
        config = AutoConfig.from_pretrained(folder)
        attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
        is_wrapped = hasattr(config, "text_config")
        self.model = (
            (AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM)
            .from_pretrained(
                folder, dtype=dtype, attn_implementation=attention, experts_implementation="eager"
            )
            .to(device)
            .eval()
        )
        self.sampled = len(AutoTokenizer.from_pretrained(folder))

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens], device=self.model.device)).logits[0].float().cpu()

    @torch.no_grad()
    def hidden_states(self, tokens):
        ids = torch.tensor([tokens], device=self.model.device)
        return self.model.model(ids).last_hidden_state[0].float().cpu()

    def logprobs(self, tokens):
        """Returns the logprob of each token but the first."""
        table = self.logits(tokens)[:-1].log_softmax(-1)
        return table.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]

    def greedy(self, prompt, count, shape=lambda logits, tokens: logits):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(shape(self.logits(tokens)[-1], tokens)[: self.sampled].argmax()))
        return tokens[len(prompt) :]
