import contextlib

from playwright.async_api import async_playwright

from tests.support.processes import require


@contextlib.asynccontextmanager
async def browser_page(**options):
    program = require("chromium")
    async with async_playwright() as playwright:
        arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
        browser = await playwright.chromium.launch(executable_path=program, args=arguments)
        try:
            yield await browser.new_page(**options)
        finally:
            await browser.close()
