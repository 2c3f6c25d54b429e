# forerun on the CPU, serving every model in its volume. See docs/service.md.

FROM python:3.12-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/forerun && /opt/forerun/bin/pip install --no-cache-dir .

FROM python:3.12-slim-bookworm
COPY --from=build /opt/forerun /opt/forerun
RUN useradd --uid 1000 --create-home --home-dir /data forerun
USER 1000
# The drain ends before the 10 seconds after which `docker stop` kills.
ENV PATH=/opt/forerun/bin:$PATH \
    FORERUN_HOME=/data \
    HF_HOME=/data/huggingface \
    FORERUN_HOST=0.0.0.0 \
    FORERUN_PORT=8080 \
    FORERUN_DRAIN=8
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import http.client, os, sys; server = http.client.HTTPConnection('127.0.0.1', int(os.environ['FORERUN_PORT'])); server.request('GET', '/health'); sys.exit(server.getresponse().status != 200)"]
ENTRYPOINT ["forerun"]
CMD ["serve"]
