"""One instance of an upstream: its era, its health, and the link that suits it."""

import asyncio
import math
import ssl
from collections.abc import Callable
from time import monotonic

from yarl import URL

from mcp_switchyard.config.addresses import redact
from mcp_switchyard.eras import requests
from mcp_switchyard.protocol import methods
from mcp_switchyard.protocol.context import Context, digest
from mcp_switchyard.protocol.errors import Failure
from mcp_switchyard.protocol.messages import Message
from mcp_switchyard.upstream import calls, stdio
from mcp_switchyard.upstream.calls import Call, Link, NotUnderstood
from mcp_switchyard.upstream.channel import Channel
from mcp_switchyard.upstream.health import Health
from mcp_switchyard.upstream.http.pool import Pool
from mcp_switchyard.upstream.legacy.adapter import Legacy
from mcp_switchyard.upstream.legacy.session import Session
from mcp_switchyard.upstream.legacy.sessions import Key
from mcp_switchyard.upstream.legacy.sse import SseChannel
from mcp_switchyard.upstream.legacy.streamable import StreamableChannel
from mcp_switchyard.upstream.modern import ModernHttp, ModernProcess
from mcp_switchyard.upstream.site import Site

PATIENCE = 2.0  # with a silent answer to server/discover, before initialize is tried too
GUESS_LIFETIME = 60.0
_STATUSES_OF_OTHER_ERA = (400, 404, 405, 406, 415)


class Replica:
    modern: ModernHttp | ModernProcess

    def __init__(
        self,
        site: Site,
        url: URL | None,
        address: str | None,
        tls: ssl.SSLContext | None,
        on_health: Callable[[], None],
    ) -> None:
        settings, runtime = site.settings, site.runtime
        self.url = url
        self.address = address  # one of several behind the URL's host name
        self.id = replica_id(url, address)
        self.in_flight = 0
        self.health = Health(on_health, is_process=url is None)
        self.pool = Pool(runtime, url, tls, settings.socket, address) if url else None
        self._site = site
        self._meetings: dict[str, asyncio.Task[Link]] = {}
        self.ask_again_at = math.inf  # for its era
        self._is_verdict = self._was_modern = False

        if pool := self.pool:
            relays = settings.forwards_authorization

            async def open_channel() -> Channel:
                return StreamableChannel(runtime, pool, relays)

            self.modern = ModernHttp(runtime, pool, relays)
            self.legacy = Legacy(site, self.id, open_channel, lambda: SseChannel(runtime, pool, relays))
        else:
            self.modern = ModernProcess(runtime, site.name, settings)
            self.legacy = Legacy(site, self.id, self.modern.hand_over, None)
        links: dict[str, Link] = {"modern": self.modern, "legacy": self.legacy}
        self.link = links.get(settings.era)

    @property
    def label(self) -> str:
        place = "stdio" if self.url is None else redact(self.url)
        return f"{place} ({self.address})" if self.address else place

    @property
    def era(self) -> str | None:
        return None if self.link is None else "legacy" if self.link is self.legacy else "modern"

    async def send(self, call: Call) -> Message:
        link = self.link or await self._meet(call)
        try:
            return await link.send(call)
        except NotUnderstood as refused:
            # The request was not read, so it can be sent again if the server has changed its era.
            may_be_unread = refused.status in (0, *_STATUSES_OF_OTHER_ERA)
            if may_be_unread and call.request.method != methods.LISTEN and self._site.settings.era == "auto":
                try:
                    if (other := await self._meet(call)) is not link and self._is_verdict:
                        self._site.runtime.metrics.retries.add(self._site.name, "era")
                        return await other.send(call)
                except NotUnderstood:
                    pass
            if refused.reply is None:
                raise
            return refused.reply

    async def _meet(self, call: Call) -> Link:
        """Shared among requests with the same credentials: another's 401 says nothing about these."""
        key = call.credentials.key
        if key not in self._meetings:
            self._meetings[key] = self._site.runtime.background.spawn(self._find_era(call))
            self._meetings[key].add_done_callback(lambda _: self._meetings.pop(key))
        return await asyncio.shield(self._meetings[key])

    def _discover(self, call: Call, timeout: float) -> Call:
        request = calls.own_request(methods.DISCOVER)
        return Call(request, Context(), timeout, credentials=call.credentials, is_own=True)

    async def _is_modern(self, call: Call) -> bool | None:
        """None if the answer is no verdict."""
        try:
            reply = await self.modern.send(call)
        except NotUnderstood as refused:
            return refused.reply is not None and requests.offers_modern(refused.reply)
        except Failure as failure:
            if failure.sent:
                return None
            raise
        return None if call.status >= 500 else requests.offers_modern(reply)

    async def _find_era(self, call: Call) -> Link:
        background, seconds = self._site.runtime.background, self._site.runtime.limits.start
        asking = background.spawn(self._is_modern(self._discover(call, seconds)))
        greeting = None
        try:
            await asyncio.wait([asking], timeout=PATIENCE)
            if not asking.done() or asking.result() is None:
                greeting = background.spawn(self.legacy.send(self._discover(call, seconds)))
                await asyncio.wait([asking, greeting], return_when=asyncio.FIRST_COMPLETED)
                if greeting.done() and greeting.exception():
                    await asyncio.wait([asking])
            verdict = asking.result() if asking.done() else None
            if verdict is None and greeting:
                await greeting
        finally:
            for task in filter(None, (asking, greeting)):
                task.cancel()
        return self._adopt(verdict)

    def _adopt(self, is_modern: bool | None) -> Link:
        if is_modern:
            self._end_sessions()
            if isinstance(self.modern, ModernProcess) and self.modern.process:
                self.modern.process.on_closed = self._forget_era
        self._is_verdict, self._was_modern = is_modern is not None, self._was_modern or bool(is_modern)
        # A modern server that seems to have turned legacy may only have had a bad moment.
        is_in_doubt = not is_modern and (self._was_modern or not self._is_verdict)
        self.ask_again_at = monotonic() + GUESS_LIFETIME if is_in_doubt else math.inf
        self.link = self.modern if is_modern else self.legacy
        return self.link

    def _forget_era(self) -> None:
        self.link = None  # the next process may be another release

    async def probe(self, call: Call) -> None:
        """Raises unless it answers. No session or process is started, unless one has failed to start."""
        settings = self._site.settings
        if is_due := self.ask_again_at <= monotonic():
            self.ask_again_at = monotonic() + GUESS_LIFETIME
        if self.pool is None:
            if not stdio.is_installed(settings):
                raise calls.unavailable("its command was not found")
            if self.health.is_up is False:
                await self.send(self._discover(call, self._site.runtime.limits.start))
            return
        is_in_doubt = self.link is None or is_due
        if is_in_doubt or self.link is self.modern:
            verdict = await self._is_modern(self._discover(call, PATIENCE if is_in_doubt else call.timeout))
            if verdict is not None:
                if settings.era == "auto" and (is_in_doubt or not verdict):
                    self._adopt(verdict)
                return
            if not is_in_doubt:
                raise calls.unavailable("it does not answer server/discover")
        await self.legacy.probe(call)

    def _end_sessions(self) -> None:
        """Those with a call under way are left to expire."""

        def is_spare(session: Session, key: Key | None) -> bool:
            is_in_use = session.busy and session.opening.done()
            return key is not None and key.replica == self.id and not is_in_use

        self._site.sessions.end_where(is_spare, for_all=False)

    async def close(self) -> None:
        self._end_sessions()
        if self.pool:
            self.pool.close()
        elif isinstance(self.modern, ModernProcess):
            await self.modern.close()


def replica_id(url: URL | None, address: str | None) -> str:
    """The same in every gateway process. It leaves out the parts of a URL that may hold a secret."""
    return "" if url is None else digest(redact(url), url.path)[:8] + (digest(address)[:8] if address else "")
