# The autoscaler's image: docker build --tag IMAGE .
FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/tpu-pools && /opt/tpu-pools/bin/pip install --no-cache-dir '/source/light[autoscaler]'

FROM python:3.11-slim
COPY --from=build /opt/tpu-pools /opt/tpu-pools
ENV PATH=/opt/tpu-pools/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 9090
ENTRYPOINT ["tpu-pools"]
CMD ["--help"]
