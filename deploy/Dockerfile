# From the root of the repository: docker build -f deploy/Dockerfile -t midstride:0.2.0 .
FROM python:3.11-slim-bookworm

# KubeRay submits jobs through Ray's dashboard, which comes with ray[default], and its probes may call wget.
ARG RAY_VERSION=2.61.0
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/source pip install --no-cache-dir /source "ray[default]==${RAY_VERSION}"

ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    RAY_worker_niceness=0 \
    RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO=0 \
    OMP_NUM_THREADS=1 \
    OPENBLAS_NUM_THREADS=1 \
    MKL_NUM_THREADS=1 \
    NUMBA_NUM_THREADS=1

RUN useradd --create-home --uid 1000 --groups dialout midstride
USER 1000
WORKDIR /home/midstride
# Without this file, Ray asks cloud metadata addresses.
RUN echo '{}' > ray_bootstrap_config.yaml

CMD ["midstride", "--help"]
