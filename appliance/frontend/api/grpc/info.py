"""The gRPC methods by which a gateway asks about the model, the server and its load."""

import hashlib
import io
import json
import time
import zipfile
from collections.abc import AsyncGenerator
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

from smg_grpc_proto import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import common_pb2

from appliance import __version__
from appliance.frontend.api.grpc.methods import Rpc
from appliance.frontend.api.sglang import info as sglang_info
from appliance.frontend.api.sglang import loads as sglang_loads
from appliance.web.errors import conflict

_CHUNK_BYTES = 1 << 20
_TOKENIZER_FILES = (
    "tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json "
    "vocab.txt merges.txt tokenizer.model tiktoken.model config.json generation_config.json "
    "preprocessor_config.json chat_template.jinja chat_template.json"
)


async def model_info(message: Any, rpc: Rpc) -> Any:
    frontend = rpc.frontend
    model = frontend.config.model
    http_info = await sglang_info.model_info(frontend)
    same = "model_path tokenizer_path is_generation weight_version served_model_name model_type"
    labels = model.pooling.labels if model.pooling else ()
    preferred = http_info["preferred_sampling_params"]
    defaults = model.sampling_defaults
    max_length = frontend.service.info.max_request_tokens
    ids = {name: model.config.get(name) for name in ("pad_token_id", "bos_token_id")}
    return pb.GetModelInfoResponse(
        **{name: http_info[name] for name in same.split()},
        **{name: value if isinstance(value, int) else -1 for name, value in ids.items()},
        architectures=model.architectures,
        preferred_sampling_params=json.dumps(preferred) if preferred else "",
        default_sampling_params_json=json.dumps(defaults) if defaults else "",
        max_context_length=max_length,
        max_req_input_len=max_length - 1,
        vocab_size=model.spec.vocab_size,
        supports_vision=http_info["has_image_understanding"],
        eos_token_ids=sorted(model.end_ids),
        id2label_json=json.dumps(dict(enumerate(labels))) if labels else "",
        num_labels=len(labels),
    )


async def server_info(message: Any, rpc: Rpc) -> Any:
    frontend = rpc.frontend
    engine = frontend.service.engine
    http_info = await sglang_info.server_info(frontend)
    scheduler_names = "max_total_num_tokens", "max_req_input_len", "internal_states"
    return pb.GetServerInfoResponse(
        server_args={k: v for k, v in http_info.items() if k not in scheduler_names},
        scheduler_info={name: http_info[name] for name in scheduler_names},
        active_requests=engine.load.running + engine.load.waiting,
        is_paused=engine.state.paused,
        uptime_seconds=time.time() - frontend.started_at,
        sglang_version=__version__,
        server_type="grpc",
        start_time={"seconds": frontend.started_at},
        max_total_num_tokens=http_info["max_total_num_tokens"],
    )


async def loads(message: Any, rpc: Rpc) -> Any:
    rank = message.dp_rank if message.HasField("dp_rank") else None
    http_loads = await sglang_loads.loads(rpc.frontend, rank, ",".join(message.include) or "all")
    entries = http_loads["loads"]
    for entry in entries:
        del entry["num_total_tokens"]
        entry["num_total_reqs"] = entry["num_running_reqs"] + entry["num_waiting_reqs"]

    def column(name: str) -> list[float]:
        return [entry[name] for entry in entries]

    aggregate = {
        "total_running_reqs": sum(column("num_running_reqs")),
        "total_waiting_reqs": sum(column("num_waiting_reqs")),
        "total_reqs": sum(column("num_total_reqs")),
        "avg_token_usage": fmean(column("token_usage")),
        "avg_throughput": fmean(column("gen_throughput")),
        "avg_utilization": fmean(column("utilization")),
    }
    num_replicas = len(rpc.frontend.service.engine.replicas)
    return pb.GetLoadsResponse(**http_loads, dp_rank_count=num_replicas, aggregate=aggregate)


async def tokenizer(message: Any, rpc: Rpc) -> AsyncGenerator[Any]:
    """Streams the tokenizer's files as a zip, whose digest comes with the last chunk."""
    text = rpc.frontend.config.text
    if not text:
        raise conflict("there is no tokenizer (--skip-tokenizer-init)")
    archive, digest = await rpc.frontend.preprocessing.run(
        rpc.request, 0, lambda: _archive(text.folder, text.chat_template), is_slow=True
    )
    for start in range(0, len(archive), _CHUNK_BYTES):
        is_last = start + _CHUNK_BYTES >= len(archive)
        data = archive[start : start + _CHUNK_BYTES]
        yield common_pb2.GetTokenizerChunk(data=data, sha256=digest if is_last else "")


@lru_cache(maxsize=1)
def _archive(folder: str, template: str | None) -> tuple[bytes, str]:
    """A zip of the tokenizer, and its digest. It holds no times, so equal files give one digest."""
    paths = [Path(folder, name) for name in _TOKENIZER_FILES.split()]
    files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    if template:  # The one that is served, in both places where a reader may look.
        config = json.loads(files.get("tokenizer_config.json", b"{}"))
        files["tokenizer_config.json"] = json.dumps(config | {"chat_template": template}).encode()
        files["chat_template.jinja"] = template.encode()
        files.pop("chat_template.json", None)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue(), hashlib.sha256(buffer.getvalue()).hexdigest()
