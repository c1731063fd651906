"""Uploads a PEFT LoRA adapter, and asks both it and the base model a question.

Usage: python examples/lora_adapter.py support ./my-adapter "How do I reset my password?"
"""

import argparse
import os
import sys
from pathlib import Path

import httpx
from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name")
parser.add_argument("directory", type=Path)
parser.add_argument("question")
args = parser.parse_args()

# Adapters are managed on the admin port, which OpenAI's client does not cover.
admin_url = os.environ.get("APPLIANCE_ADMIN_URL", "http://localhost:30001")
with (
    open(args.directory / "adapter_config.json", "rb") as config,
    open(args.directory / "adapter_model.safetensors", "rb") as weights,
):
    upload = httpx.post(
        f"{admin_url}/admin/v1/adapters",
        headers={"Authorization": f"Bearer {os.environ['APPLIANCE_ADMIN_API_KEY']}"},
        data={"name": args.name},
        files=[("file", config), ("file", weights)],
        timeout=600,
    )
if upload.is_error:
    sys.exit(upload.json()["error"]["message"])

client = OpenAI(base_url=os.environ["OPENAI_BASE_URL"], api_key=os.environ["OPENAI_API_KEY"])
for model in "default", args.name:  # A request selects an adapter by its name.
    response = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": args.question}],
        max_tokens=50,
        temperature=0,
    )
    print(f"{model}: {response.choices[0].message.content}")
