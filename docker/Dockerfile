# From the checkout: docker build -f docker/Dockerfile -t banditstream .
FROM python:3.14-slim-trixie AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY stream stream
RUN python -m venv --without-pip /opt/banditstream \
    && pip --python /opt/banditstream/bin/python install --no-cache-dir ".[registry]"
COPY --chmod=755 docker/entrypoint.sh /opt/banditstream/bin/entrypoint
COPY docker/compile_kernels.py ./
RUN /opt/banditstream/bin/python compile_kernels.py /opt/banditstream/kernels

FROM python:3.14-slim-trixie
COPY --from=build /opt/banditstream /opt/banditstream
ENV PATH=/opt/banditstream/bin:$PATH \
    NUMBA_CACHE_DIR=/tmp/kernels \
    OMP_NUM_THREADS=1 \
    BANDITSTREAM_WORKER_HOST=0.0.0.0 \
    BANDITSTREAM_WORKER_PORTS_TO_TRY=1 \
    BANDITSTREAM_SIDECAR_HOST=0.0.0.0 \
    BANDITSTREAM_SERVE_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8000 8080 9464
ENTRYPOINT ["/opt/banditstream/bin/entrypoint"]
CMD ["worker"]
