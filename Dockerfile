# Untested: no container engine was at hand to build it.
FROM python:3.14-slim
COPY pyproject.toml requirements.lock README.md LICENSE /source/
COPY src /source/src
ENV NUMBA_CACHE_DIR=/var/cache/metric-broker METRIC_BROKER_DATA=/data METRIC_BROKER_HOST=0.0.0.0
RUN pip install --no-cache-dir --constraint /source/requirements.lock "/source[postgres]" \
    && useradd --system broker \
    && install -d -o broker -m 700 /data "$NUMBA_CACHE_DIR"
USER broker
# Compiles the kernels now, and not at the first start.
RUN python -c "import metric_broker.server.serve"
VOLUME /data
EXPOSE 8750 1883
ENTRYPOINT ["metric-broker"]
CMD ["serve"]
