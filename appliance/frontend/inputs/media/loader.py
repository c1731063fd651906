"""Fetches and prepares a call's media, off the event loop."""

import asyncio
from functools import partial

from appliance.config.frontend import FrontendConfig
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.media.decoding import DecodeBudget, MediaError
from appliance.frontend.inputs.media.processor import MediaProcessor, ProcessedMedia
from appliance.frontend.inputs.media.sources import Downloader, MediaInput
from appliance.frontend.inputs.thread_pools import FairThreadPool, TenantSemaphores
from appliance.web.errors import invalid

_CALLS_AT_ONCE = 8  # The others wait, holding no more than their files.
_CALLS_PER_TENANT = 2


class MediaLoader:
    def __init__(self, config: FrontendConfig) -> None:
        media = config.model.media
        self.modalities = set(media.placeholders if media else ())
        self._preparer = MediaProcessor(config.model) if media else None
        self._downloader = Downloader(config.media_hosts, config.http.max_body_bytes)
        self._workers = FairThreadPool("media")
        self._tenant_turns = TenantSemaphores(_CALLS_PER_TENANT)
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def load(self, tenant: str, media_inputs: list[MediaInput]) -> list[ProcessedMedia]:
        if not media_inputs:
            return []
        for modality, _, field in media_inputs:
            if modality not in self.modalities:
                raise invalid(field, f"this model takes no {modality}")
        if len(media_inputs) > limits.MAX_MEDIA:
            field = media_inputs[-1].field
            raise invalid(
                field, f"{len(media_inputs):,} media, but the limit is {limits.MAX_MEDIA}"
            )
        files = await self._downloader.fetch([one for one in media_inputs if one.is_remote])
        budget, size = DecodeBudget(), 0
        known: dict[tuple[str, str], ProcessedMedia] = {}
        async with self._tenant_turns.of(tenant), self._turns:
            for one in media_inputs:
                if one[:2] not in known:
                    work = partial(self._prepare, one, files.get(one.source), budget)
                    known[one[:2]] = await self._workers.run(tenant, work)
                size += len(known[one[:2]].media.data)
                if size > limits.MAX_CALL_MEDIA_BYTES:
                    limit = f"{limits.MAX_CALL_MEDIA_BYTES:,} bytes"
                    raise invalid(one.field, f"the call's media, once scaled, pass {limit}")
        return [known[one[:2]] for one in media_inputs]

    def _prepare(
        self, attachment: MediaInput, data: bytes | None, budget: DecodeBudget
    ) -> ProcessedMedia:
        assert self._preparer
        try:
            data = attachment.inline_bytes() if data is None else data
            return self._preparer.process(attachment.modality, data, budget)
        except MediaError as error:
            raise invalid(attachment.field, str(error)) from None
