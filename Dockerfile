# docker build -t wsikit .
# docker run --rm --init --gpus all --user "$(id -u):$(id -g)" \
#     -v /archive:/archive:ro -v "$PWD":/data \
#     wsikit classify /archive --model /data/vit_b16 --out /data/results
FROM python:3.12-slim

# PyPI's torch brings its own CUDA. For a smaller image with no GPU, build with
# --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG TORCH_INDEX=
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch torchvision

COPY pyproject.toml README.md LICENSE /src/
COPY wsikit /src/wsikit
COPY cli /src/cli
COPY napari_plugin /src/napari_plugin
RUN pip install --no-cache-dir /src && rm -r /src

# Caches need a home and torch a user name, whichever user the container runs as.
ENV HOME=/tmp USER=wsikit
USER 1000
WORKDIR /data
ENTRYPOINT ["wsikit"]
