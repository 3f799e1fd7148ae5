# From the project's root: docker build -f compose/Dockerfile -t crossdock .
FROM python:3.11-bookworm AS build
COPY . /source
RUN python -m venv /opt/crossdock \
    && /opt/crossdock/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[all]"

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --home-dir /var/lib/crossdock --create-home crossdock
COPY --from=build /opt/crossdock /opt/crossdock
ENV PATH=/opt/crossdock/bin:$PATH \
    CROSSDOCK_STORE=/var/lib/crossdock \
    CROSSDOCK_HEALTH_URL=http://127.0.0.1:15672/healthz
USER 10001:10001
# The route file's folder, so that `docker exec NAME crossdock status` finds the site.
WORKDIR /etc/crossdock
VOLUME /var/lib/crossdock
EXPOSE 1883 4222 5672 15672 61613
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import os, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(os.environ['CROSSDOCK_HEALTH_URL'], timeout=4)"]
ENTRYPOINT ["crossdock"]
CMD ["run", "--watch", "routes.yaml"]
