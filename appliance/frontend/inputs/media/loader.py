"""Fetches and processes a call's media items, off the event loop."""

import asyncio
from functools import partial

from appliance.config.frontend import FrontendConfig
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.media.decoding import DecodeBudget, MediaError
from appliance.frontend.inputs.media.processors import new_processor
from appliance.frontend.inputs.media.processors.base import ProcessedMedia
from appliance.frontend.inputs.media.sources import Downloader, MediaInput
from appliance.frontend.inputs.thread_pools import FairThreadPool, TenantSemaphores
from appliance.web.errors import invalid

_CALLS_AT_ONCE = 8  # The others wait, holding no more than their files.
_CALLS_PER_TENANT = 2


class MediaLoader:
    """Loads media items, with limits on how many calls do so at once."""

    def __init__(self, config: FrontendConfig) -> None:
        media = config.model.media
        self.modalities = set(media.placeholders if media else ())
        self._processor = new_processor(config.model) if media else None
        is_text_only = config.model.has_towers and not media
        self._hint = ", since only its text model is served" if is_text_only else ""
        self._downloader = Downloader(config.media_hosts, config.http.max_body_bytes)
        self._threads = FairThreadPool("media")
        self._tenant_semaphores = TenantSemaphores(_CALLS_PER_TENANT)
        self._semaphore = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def load(self, tenant: str, inputs: list[MediaInput]) -> list[ProcessedMedia]:
        """The processed item for each input. One that is repeated is processed once."""
        if not inputs:
            return []
        self._check(inputs)
        files = await self._downloader.fetch([item for item in inputs if item.is_remote])
        budget = DecodeBudget()
        cache: dict[tuple[str, str], ProcessedMedia] = {}
        loaded = []
        num_bytes = 0
        async with self._tenant_semaphores.of(tenant), self._semaphore:
            for item in inputs:
                key = item.modality, item.source
                if key not in cache:
                    work = partial(self._process, item, files.get(item.source), budget)
                    cache[key] = await self._threads.run(tenant, work)
                loaded.append(cache[key])
                num_bytes += len(cache[key].item.data)
                if num_bytes > limits.MAX_CALL_MEDIA_BYTES:
                    limit = f"{limits.MAX_CALL_MEDIA_BYTES:,} bytes"
                    raise invalid(item.field, f"the call's media, once scaled, pass {limit}")
        return loaded

    def _check(self, inputs: list[MediaInput]) -> None:
        for item in inputs:
            if item.modality not in self.modalities:
                raise invalid(item.field, f"this model takes no {item.modality}{self._hint}")
        if len(inputs) > limits.MAX_MEDIA:
            message = f"{len(inputs):,} media items, but the limit is {limits.MAX_MEDIA}"
            raise invalid(inputs[-1].field, message)

    def _process(
        self, item: MediaInput, downloaded: bytes | None, budget: DecodeBudget
    ) -> ProcessedMedia:
        assert self._processor
        data = item.inline_bytes() if downloaded is None else downloaded
        try:
            return self._processor.process(item.modality, data, budget)
        except MediaError as error:
            raise invalid(item.field, str(error)) from None
