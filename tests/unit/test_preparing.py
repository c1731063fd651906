"""Where a front prepares a request."""

import asyncio
import threading

from appliance.config.settings import Settings
from appliance.frontend.jobs import JobBuilder
from appliance.launch.configs import front_config
from appliance.launch.model_files import read_model


def test_a_page_of_text_neither_blocks_the_loop_nor_waits_for_large_bodies(tiny):
    settings = Settings(skip_tokenizer_init=True)
    model, _ = read_model(str(tiny), settings)
    builder = JobBuilder(front_config(settings, "tiny", model, None), seeds=None)

    async def threads_for(*sizes):
        release = threading.Event()
        large = asyncio.gather(*(builder.off_loop(1 << 20, release.wait) for _ in range(8)))
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout(30):
                return [await builder.off_loop(size, threading.current_thread) for size in sizes]
        finally:
            release.set()
            await large

    line, page = asyncio.run(threads_for(200, 6000))
    assert line is threading.current_thread() is not page
