# One image for every program. From the repository's root:
#   docker build --file deploy/Dockerfile --tag moorage:0.1.0 .
FROM python:3.11-slim AS build
COPY pyproject.toml README.md LICENSE requirements-dev.txt /source/
COPY src /source/src
RUN python -m venv /opt/moorage \
 && /opt/moorage/bin/pip install --no-cache-dir --constraint /source/requirements-dev.txt \
    "/source[router,tracing,agent,devices,wasm,history]"

FROM python:3.11-slim
COPY --from=build /opt/moorage /opt/moorage
ENV PATH=/opt/moorage/bin:$PATH
USER 65532:65532
ENTRYPOINT ["moorage"]
CMD ["--help"]
