"""Asks a vision model about an image file.

Usage: python examples/image.py cat.png "What is in this image?"
"""

import argparse
import base64
import mimetypes
import os
from pathlib import Path

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", type=Path)
parser.add_argument("question")
args = parser.parse_args()

# The server fetches http(s) URLs only from an --allowed-media-host, so send the file itself.
media_type, _ = mimetypes.guess_type(args.image)
data_url = f"data:{media_type};base64,{base64.b64encode(args.image.read_bytes()).decode()}"

client = OpenAI(base_url=os.environ["OPENAI_BASE_URL"], api_key=os.environ["OPENAI_API_KEY"])
response = client.chat.completions.create(
    model="default",
    messages=[
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": data_url}},
                {"type": "text", "text": args.question},
            ],
        }
    ],
    max_tokens=100,
)
print(response.choices[0].message.content)
