# Two targets, `server` and `client`. docs/containers.md says how to build and run them.
FROM python:3.12-slim-bookworm AS build
# One of robosuite's dependencies compiles.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev linux-libc-dev
RUN pip install uv
WORKDIR /source
COPY pyproject.toml README.md ./
COPY src src
ENV UV_PROJECT_ENVIRONMENT=/opt/plugrl UV_COMPILE_BYTECODE=1

FROM build AS build-server
# JAX's wheels bring the CUDA libraries, and the container runtime brings the driver.
ARG SERVER_EXTRAS="cuda"
RUN uv sync --no-dev --no-editable $(for x in $SERVER_EXTRAS; do echo --extra "$x"; done)

FROM build AS build-client
ARG EXTRAS="classic mujoco video"
RUN uv sync --no-dev --no-editable $(for x in $EXTRAS; do echo --extra "$x"; done)

FROM python:3.12-slim-bookworm AS base
RUN useradd --create-home --uid 1000 plugrl && install -d -o plugrl -g plugrl /home/plugrl/runs
WORKDIR /home/plugrl
ENV PATH=/opt/plugrl/bin:$PATH PYTHONUNBUFFERED=1

FROM base AS server
COPY --from=build-server /opt/plugrl /opt/plugrl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER plugrl
EXPOSE 8000
ENTRYPOINT ["plugrl-run-server"]
CMD ["--help"]

FROM base AS client
RUN apt-get update && apt-get install -y --no-install-recommends \
    libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libglib2.0-0 libopengl0 libosmesa6 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-client /opt/plugrl /opt/plugrl
USER plugrl
ENTRYPOINT ["plugrl-run-env-client"]
CMD ["--help"]
