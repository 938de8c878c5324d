# Any Debian image with Python 3.11 or later and its venv module will do.
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN python -m venv /opt/t1d-cds
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE* NOTICE* ./
COPY fhir_mapping fhir_mapping
COPY models models
COPY cds_service cds_service
# Without the `train` extra there is no torch: the LSTM is served by onnxruntime.
RUN /opt/t1d-cds/bin/pip install --no-cache-dir --constraint requirements.lock ".[postgres]"

FROM ${BASE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data --shell /usr/sbin/nologin cds \
    && install --directory --owner cds --group cds --mode 700 /data
COPY --from=build /opt/t1d-cds /opt/t1d-cds
ENV PATH=/opt/t1d-cds/bin:$PATH PYTHONUNBUFFERED=1
# A numeric id lets Kubernetes verify runAsNonRoot.
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
# http.client ignores the proxy environment variables.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s \
    CMD ["python", "-I", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["t1d-cds"]
# A relative SQLite file lies beside the settings, so the default one lands on the volume.
CMD ["serve", "--config", "/data/settings.toml", "--host", "0.0.0.0"]
