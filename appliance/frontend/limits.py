"""Caps on what one request may ask for. Body size and queue length are settings."""

MAX_N = 4096
MAX_PROMPTS = 4096
MAX_SEQUENCES = 16384  # Prompts times n.
MAX_MESSAGES = 16384
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 1024
MAX_LOGIT_BIASES = 16384
MAX_TOP_LOGPROBS = 128
MAX_ECHOED = 1 << 22  # Prompt tokens in a reply, times n, times the logprobs of each.
MAX_OUTPUT_LOGPROBS = 1 << 25  # max_tokens, times n, times the alternatives of each.
MAX_LABEL_LENGTH = 1024  # Ids, salts and names.
