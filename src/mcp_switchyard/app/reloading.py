"""Reloading on a signal, or when a file changes."""

import asyncio
import contextlib
import gc
import ssl
from collections.abc import Callable, Iterable
from pathlib import Path

from mcp_switchyard.app.switchyard import Switchyard
from mcp_switchyard.config import Config, ConfigError
from mcp_switchyard.config.settings import ListenerTls
from mcp_switchyard.telemetry import log

POLL_EVERY = 0.25


def listener_context(settings: ListenerTls, context: ssl.SSLContext | None = None) -> ssl.SSLContext:
    context = context or ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.cert, settings.key, password="")
    except OSError as error:
        raise ConfigError(f"tls: the certificate and key cannot be loaded: {error.strerror}.") from None
    return context


def _stamps(files: Iterable[Path]) -> dict[Path, object]:
    """`stat` follows links, so it sees Kubernetes swap a directory, where a watch on the file would not."""
    stamps: dict[Path, object] = dict.fromkeys(files)
    for path in stamps:
        with contextlib.suppress(OSError):
            found = path.stat()
            stamps[path] = (found.st_ino, found.st_size, found.st_mtime_ns) if path.is_file() else None
    return stamps


class Reloader:
    def __init__(
        self, load: Callable[[], Config], config: Config, switchyard: Switchyard, tls: ssl.SSLContext | None
    ) -> None:
        self.is_asked = False
        self._load = load
        self._switchyard = switchyard
        self._tls = tls
        self._loaded = _stamps(config.files)
        for outcome in ("applied", "failed"):
            switchyard.metrics.reloads.add(outcome, amount=0)

    def ask(self) -> None:
        self.is_asked = True

    async def run(self) -> None:
        seen = self._loaded
        while True:
            await asyncio.sleep(POLL_EVERY)
            before, seen = seen, _stamps(self._loaded)
            # A file that is still being written may be valid, and lack its last rules.
            if self.is_asked or (seen != self._loaded and seen == before):
                self.is_asked = False
                files = await self._reload()
                self._loaded = _stamps(files) | {path: seen[path] for path in files if path in seen}

    async def _reload(self) -> list[Path]:
        switchyard, files = self._switchyard, list(self._loaded)
        try:
            config = await asyncio.to_thread(self._load)
            files = config.files
            if config.settings.tls:
                listener_context(config.settings.tls)  # a bad pair must not touch the context in use
            switchyard.reload(config)
            if config.settings.tls:
                listener_context(config.settings.tls, self._tls)
        except ConfigError as error:
            switchyard.is_stale, files = True, [*files, *error.files]
            log.error("the configuration was not reloaded", cause=str(error))
        except Exception as error:  # the next change must still be seen
            switchyard.is_stale = True
            log.error("the configuration was not reloaded", error=error)
        else:
            switchyard.is_stale = False
            log.configure(config.settings.log)
            log.info("the configuration was reloaded")
            for warning in config.warnings:
                log.warning("check the configuration", cause=warning)
        gc.collect()  # earlier configurations are cycles, and full collections are rare
        switchyard.metrics.reloads.add("failed" if switchyard.is_stale else "applied")
        return files
