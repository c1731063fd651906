"""Extracts typed fields from a product review, with a JSON schema.

Usage: python examples/json_schema.py "I love this kettle. Five stars!"
"""

import argparse
import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Review(BaseModel):
    """The fields to extract. OpenAI's client turns this class into the schema."""

    product: str = Field(max_length=40)
    sentiment: Literal["positive", "neutral", "negative"]
    stars: int = Field(ge=1, le=5)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("review")
args = parser.parse_args()

client = OpenAI(base_url=os.environ["OPENAI_BASE_URL"], api_key=os.environ["OPENAI_API_KEY"])
# The model does not see the schema, so the prompt says what to write.
prompt = f"Review: {args.review}\n\nGive this review's product, sentiment and stars as JSON."
response = client.chat.completions.parse(
    model="default", messages=[{"role": "user", "content": prompt}], response_format=Review
)
print(repr(response.choices[0].message.parsed))
