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
MAX_STOP_PATTERNS = 32
MAX_STOP_PATTERN_LENGTH = 256
MAX_SCORED_IDS = 1024
MAX_REPEATED_TEXT = 1 << 25  # A query or a suffix, times the prompts that it goes into.
MAX_HIDDEN_VALUES = 1 << 24
MAX_ROUTES = 1 << 28
MAX_EMBEDDING_VALUE = 1e4  # Stays finite in float16.
MAX_TOOLS = 1024
MAX_SCHEMA_PARTS = 20_000
MAX_GRAMMAR_BYTES = 1 << 20
MAX_CALL_GRAMMAR_BYTES = 64 << 20  # Each prompt's copy counts.
MAX_SESSIONS = 1024  # Of a tenant.
MAX_SESSION_TOKENS = 1 << 24  # Likewise.
