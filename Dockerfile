ARG BASE=python:3.13-slim-trixie

FROM ${BASE} AS build
WORKDIR /src
COPY requirements/extras.txt requirements.txt
RUN python3 -m venv /opt/switchyard \
    && /opt/switchyard/bin/pip install --no-cache-dir --requirement requirements.txt
COPY pyproject.toml README.md ./
COPY src src
# hadolint ignore=DL3013
RUN /opt/switchyard/bin/pip install --no-cache-dir --no-deps .

FROM ${BASE}
COPY --from=build /opt/switchyard /opt/switchyard
# Variables override the file, so a mounted configuration listens on all interfaces too.
ENV PATH=/opt/switchyard/bin:$PATH \
    PYTHONDONTWRITEBYTECODE=1 \
    SWITCHYARD_LISTEN=0.0.0.0:8080 \
    SWITCHYARD_ADMIN_LISTEN=0.0.0.0:9464
USER 65532:65532
EXPOSE 8080 9464
HEALTHCHECK --interval=15s --timeout=5s --start-period=10s CMD ["python3", "-c", "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1', int(os.environ['SWITCHYARD_ADMIN_LISTEN'].rpartition(':')[2])); \
c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["mcp-switchyard"]
CMD ["serve"]
