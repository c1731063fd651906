"""Submits questions as a batch, waits for it, and prints the answers.

Usage: python examples/batch.py "What is the capital of France?" "Why is the sky blue?"
"""

import argparse
import json
import os
import sys
import time

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", nargs="+")
args = parser.parse_args()

rows = [
    {
        "custom_id": f"question-{number}",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"messages": [{"role": "user", "content": question}], "max_tokens": 50},
    }
    for number, question in enumerate(args.questions, start=1)
]
jsonl = "\n".join(json.dumps(row) for row in rows)

client = OpenAI(base_url=os.environ["OPENAI_BASE_URL"], api_key=os.environ["OPENAI_API_KEY"])
file = client.files.create(file=("questions.jsonl", jsonl.encode()), purpose="batch")
batch = client.batches.create(
    input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
)
while batch.status not in ("completed", "failed", "expired", "cancelled"):
    time.sleep(1)
    batch = client.batches.retrieve(batch.id)

if batch.output_file_id:
    for line in client.files.content(batch.output_file_id).content.splitlines():
        result = json.loads(line)
        answer = result["response"]["body"]["choices"][0]["message"]["content"]
        print(f"{result['custom_id']}: {answer}")

# A completed batch can still have rows that failed.
if batch.error_file_id:
    sys.exit(f"Some rows failed:\n{client.files.content(batch.error_file_id).text}")
if batch.status != "completed":
    sys.exit(f"The batch is {batch.status}: {batch.errors}")
