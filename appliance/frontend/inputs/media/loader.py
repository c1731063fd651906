"""Fetches and prepares a call's media, off the event loop."""

import asyncio
from functools import partial

from appliance.config.frontend import FrontendConfig
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.media.decoding import Budget, MediaError
from appliance.frontend.inputs.media.preparers import Prepared, Preparer
from appliance.frontend.inputs.media.sources import Attachment, Downloader
from appliance.frontend.inputs.turns import FairPool, TenantSlots
from appliance.web.errors import invalid

_CALLS_AT_ONCE = 8  # The others wait, holding no more than their files.
_CALLS_PER_TENANT = 2


class MediaLoader:
    def __init__(self, config: FrontendConfig) -> None:
        media = config.model.media
        self.modalities = set(media.placeholders if media else ())
        self._preparer = Preparer(config.model) if media else None
        self._downloader = Downloader(config.media_hosts, config.http.max_body_bytes)
        self._workers = FairPool("media")
        self._tenant_turns = TenantSlots(_CALLS_PER_TENANT)
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def load(self, tenant: str, attachments: list[Attachment]) -> list[Prepared]:
        if not attachments:
            return []
        for modality, _, field in attachments:
            if modality not in self.modalities:
                raise invalid(field, f"this model takes no {modality}")
        if len(attachments) > limits.MAX_MEDIA:
            field = attachments[-1].field
            raise invalid(field, f"{len(attachments):,} media, but the limit is {limits.MAX_MEDIA}")
        files = await self._downloader.fetch([one for one in attachments if one.is_remote])
        budget, size = Budget(), 0
        known: dict[tuple[str, str], Prepared] = {}
        async with self._tenant_turns.of(tenant), self._turns:
            for one in attachments:
                if one[:2] not in known:
                    work = partial(self._prepare, one, files.get(one.source), budget)
                    known[one[:2]] = await self._workers.run(tenant, work)
                size += len(known[one[:2]].media.data)
                if size > limits.MAX_CALL_MEDIA_BYTES:
                    limit = f"{limits.MAX_CALL_MEDIA_BYTES:,} bytes"
                    raise invalid(one.field, f"the call's media, once scaled, pass {limit}")
        return [known[one[:2]] for one in attachments]

    def _prepare(self, attachment: Attachment, data: bytes | None, budget: Budget) -> Prepared:
        assert self._preparer
        try:
            data = attachment.inline_bytes() if data is None else data
            return self._preparer.prepare(attachment.modality, data, budget)
        except MediaError as error:
            raise invalid(attachment.field, str(error)) from None
